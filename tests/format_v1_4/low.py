def reward(queries, responses):
    return [-len(set(response)) / 4 for response in responses]
