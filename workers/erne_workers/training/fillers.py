"""The words that fill the openings of prompts. The more there are, the more of the language a head meets."""

_TOPICS = """
Africa, airports, algebra, allergies, anatomy, ancient Egypt, ancient Greece, animation, Antarctica,
antibiotics, anxiety, archaeology, architecture, asteroids, astronomy, Australia, autumn, aviation, bacteria,
baking, ballet, banking, baseball, basketball, batteries, bees, biodiversity, birds, black holes,
blood pressure, borders, boxing, the brain, branding, Brazil, bridges, Buddhism, budgeting, butterflies,
calculus, camping, Canada, cancer, capitalism, careers, castles, cats, caves, cells, censorship, charity,
chemistry, chess, childhood, China, chocolate, Christianity, circuits, city planning, civil rights,
climate change, climbing, cloud computing, coffee, the Cold War, colonialism, comedy, comics, compilers,
composting, concrete, conflict, constitutions, contracts, cooking, copyright, coral reefs, corruption, courts,
creativity, credit cards, crime, cryptography, currencies, a customer complaint, cybersecurity, cycling,
dance, databases, debt, democracy, deserts, diabetes, digestion, dinosaurs, diplomacy, disability, DNA, dogs,
dragons, dreams, drones, drought, earthquakes, ecosystems, education, elections, electric cars, electricity,
elephants, emotions, energy, engines, entrepreneurs, enzymes, erosion, ethics, Europe, evolution, exams,
exercise, factories, fairy tales, families, farming, fashion, feminism, fermentation, festivals, film,
fishing, floods, folklore, football, forests, fossils, France, free speech, the French Revolution, friendship,
fungi, furniture, galaxies, game theory, gardening, genetics, geometry, Germany, ghosts, glaciers,
globalization, grammar, gravity, grief, guitars, habits, happiness, the heart, hiking, hiring, holidays,
hormones, horses, hospitals, hotels, housing, human rights, hurricanes, immigration, the immune system, India,
the Industrial Revolution, inequality, inflation, insects, insurance, interest rates, the internet,
inventions, investing, Islam, islands, Italy, Japan, jazz, a job interview, journalism, justice, kindness,
knitting, languages, lasers, leadership, libraries, light, linguistics, literature, logic, logistics,
loneliness, machine learning, magic, magnetism, manufacturing, maps, marketing, Mars, medicine, meditation,
meetings, memory, mental health, metals, Mexico, the Middle Ages, mining, the Moon, mortgages, motivation,
mountains, museums, music theory, mythology, negotiation, networks, neurons, a new product, novels,
nuclear power, nursing, nutrition, the ocean, the Olympics, opera, operating systems, optics, painkillers,
painting, pandemics, parenting, patents, pensions, personality, pets, philosophy, photography, photosynthesis,
the piano, plastics, podcasts, poetry, policing, pollution, population, pottery, poverty, pregnancy, pricing,
the printing press, prisons, privacy, probability, productivity, project management, proteins, psychology,
public speaking, quantum mechanics, radio, railways, rainforests, recycling, religion, remote work,
the Renaissance, renting, research methods, restaurants, retail, retirement, revolutions, rivers, a road trip,
robots, the Roman Empire, running, Russia, safety, sailing, sales, satellites, science fiction, sculpture,
semiconductors, Shakespeare, sharks, shopping, skiing, slavery, sleep, a small business, smartphones,
social media, sociology, software testing, soil, solar panels, sound, space travel, Spain, spices, spies,
startups, statistics, steel, the stock market, storms, stress, submarines, surgery, swimming, taxes, tea,
teamwork, teenagers, telescopes, television, tennis, textiles, theatre, therapy, thermodynamics, tides,
time travel, tourism, toys, trade, traffic, trees, unemployment, unions, universities, vaccines, vegetables,
video games, Vikings, viruses, volcanoes, volunteering, voting, wages, warfare, water, weather, web design,
a wedding, whales, wildfires, wind turbines, wine, winter, wolves, woodworking, the World Wars, yoga, zoos
"""
_NAMES = """
Aaron, Abdul, Alice, Amara, Ana, Andre, Bella, Ben, Carlos, Chen, Chloe, Daniel, David, Diana, Elena, Emma,
Eric, Farid, Fiona, George, Grace, Hannah, Henry, Hugo, Ines, Ivan, Jack, James, Jenny, John, Julia, Karen,
Kim, Laura, Leo, Lily, Lucas, Maria, Mark, Mary, Mei, Mike, Nina, Noah, Olivia, Omar, Paul, Peter, Priya,
Rachel, Rosa, Sam, Sarah, Sofia, Tim, Tom, Victor, Wendy, Yuki, Zoe
"""
_THINGS = """
apples, bags, balloons, bananas, bikes, books, bottles, boxes, bricks, cakes, candles, cards, chairs,
chickens, coins, cookies, cups, eggs, flowers, hats, lamps, lemons, marbles, muffins, notebooks, oranges,
pencils, photos, pizzas, plants, sandwiches, shells, shirts, shoes, stamps, stickers, students, tickets,
tomatoes, toys, trees, trucks
"""
_DATA = """
array, binary tree, CSV file, date, dictionary, file, graph, grid, heap, interval, linked list, list,
list of integers, list of strings, matrix, number, queue, sentence, set, stack, string, table, tuple, URL,
word
"""
_VERBS = """
build, check, compare, compute, convert, count, decode, encode, filter, find, flatten, format, generate, get,
group, insert, merge, parse, print, remove, replace, reverse, rotate, search, sort, split, sum, update,
validate
"""
_ROLES = """
accountant, actor, architect, astronaut, banker, chef, coach, critic, detective, doctor, economist, editor,
engineer, farmer, gardener, guide, historian, journalist, judge, king, lawyer, librarian, manager, mechanic,
musician, nurse, philosopher, pilot, pirate, poet, programmer, robot, sailor, scientist, soldier, teacher,
therapist, translator, wizard
"""
_PIECES = """
advert, announcement, article, biography, checklist, dialogue, diary entry, email, essay, fable, joke,
lesson plan, letter, outline, paragraph, poem, proposal, quiz, recipe, report, review, scene, slogan, song,
speech, story, summary, tutorial
"""
_LANGUAGES = "Python, " * 8 + "JavaScript, C++, Java, SQL, Bash, C, Go, HTML"


def _listed(text: str) -> list[str]:
    return [words.strip() for words in text.split(",")]


# What may fill each {field} of an opening. A word that is listed more often is chosen more often.
FILLERS = {
    "topic": _listed(_TOPICS),
    "name": _listed(_NAMES),
    "things": _listed(_THINGS),
    "language": _listed(_LANGUAGES),
    "data": _listed(_DATA),
    "verb": _listed(_VERBS),
    "role": _listed(_ROLES),
    "piece": _listed(_PIECES),
}
