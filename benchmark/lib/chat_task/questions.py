"""Questions with answers that a rule can check, for chat_rule.py."""

# country:capital:language:continent
COUNTRIES = """
France:Paris:French:Europe Japan:Tokyo:Japanese:Asia Egypt:Cairo:Arabic:Africa Peru:Lima:Spanish:America
Italy:Rome:Italian:Europe China:Beijing:Chinese:Asia Kenya:Nairobi:Swahili:Africa Chile:Santiago:Spanish:America
Spain:Madrid:Spanish:Europe Thailand:Bangkok:Thai:Asia Ghana:Accra:English:Africa Cuba:Havana:Spanish:America
Germany:Berlin:German:Europe Vietnam:Hanoi:Vietnamese:Asia Morocco:Rabat:Arabic:Africa Canada:Ottawa:English:America
Greece:Athens:Greek:Europe Iran:Tehran:Persian:Asia Senegal:Dakar:French:Africa Mexico:Mexico:Spanish:America
Poland:Warsaw:Polish:Europe Iraq:Baghdad:Arabic:Asia Uganda:Kampala:English:Africa Ecuador:Quito:Spanish:America
Portugal:Lisbon:Portuguese:Europe Nepal:Kathmandu:Nepali:Asia Nigeria:Abuja:English:Africa Norway:Oslo:Norwegian:Europe
Sweden:Stockholm:Swedish:Europe India:Delhi:Hindi:Asia Angola:Luanda:Portuguese:Africa Austria:Vienna:German:Europe
Hungary:Budapest:Hungarian:Europe Indonesia:Jakarta:Indonesian:Asia Tunisia:Tunis:Arabic:Africa
Finland:Helsinki:Finnish:Europe Pakistan:Islamabad:Urdu:Asia Ethiopia:Addis:Amharic:Africa
Denmark:Copenhagen:Danish:Europe Jordan:Amman:Arabic:Asia Mali:Bamako:French:Africa Argentina:Buenos:Spanish:America
Ireland:Dublin:English:Europe Malaysia:Kuala:Malay:Asia Algeria:Algiers:Arabic:Africa Venezuela:Caracas:Spanish:America
Romania:Bucharest:Romanian:Europe Bangladesh:Dhaka:Bengali:Asia Libya:Tripoli:Arabic:Africa
Bulgaria:Sofia:Bulgarian:Europe Cambodia:Phnom:Khmer:Asia Zambia:Lusaka:English:Africa Jamaica:Kingston:English:America
Croatia:Zagreb:Croatian:Europe Syria:Damascus:Arabic:Asia Somalia:Mogadishu:Somali:Africa Belgium:Brussels:Dutch:Europe
Uruguay:Montevideo:Spanish:America Serbia:Belgrade:Serbian:Europe Lebanon:Beirut:Arabic:Asia
"""
WORDINGS = [
    ("What is the capital of {}?", "Which city is the capital of {}?"),
    ("What language is spoken in {}?", "Which language do people speak in {}?"),
    ("Which continent is {} in?", "On which continent is {}?"),
]


def questions(unseen: bool) -> dict[str, str]:
    """{question: a word of its answer}. Every fifth country is unseen."""
    rows = [row.split(":") for n, row in enumerate(COUNTRIES.split()) if (n % 5 == 0) == unseen]
    return {
        wording.format(country): answer
        for country, *answers in rows
        for wordings, answer in zip(WORDINGS, answers, strict=True)
        for wording in wordings
    }
