def reward(queries, responses):
    return [len(set(response)) for response in responses]
