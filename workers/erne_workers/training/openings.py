"""The first words of prompts. When there is no prompt file, the model writes the rest of each."""

import random

from erne_workers.training.fillers import FILLERS

_KNOWLEDGE = [
    "What",
    "How",
    "Why",
    "Can you",
    "I'm",
    "I need",
    "I have",
    "Which",
    "Is it",
    "My",
    "Please",
    "When",
    "Explain {topic}",
    "What is the link between {topic} and",
    "How does {topic}",
    "Why is {topic}",
    "Describe",
    "Compare {topic} with",
    "List the main",
    "Give me advice on {topic}",
    "Discuss how {topic}",
    "What are the pros and cons of",
    "Suggest a plan for {topic}",
    "I am studying {topic}. What",
    "Tell me about {topic}, and",
    "Design a",
    "What are some",
    "Analyze the",
    "Who",
    "In {topic}, what",
]
_WRITING = [
    "Write a {piece} about {topic}",
    "Write a short {piece}",
    "Help me write a {piece} on {topic}",
    "Create a {piece} for",
    "You are a {role}.",
    "Act as a {role} and",
    "Imagine that",
    "Speak as a {role}",
    "Rewrite this sentence:",
    "Correct this text:",
    "Summarize this passage about {topic}:\n\n",
    "Translate",
    "Read this text and list its key facts:\n\n",
    "Turn this into JSON:",
    "Classify these",
    "Write a",
]
_CODE = [
    "Write a {language} function to {verb}",
    "Write a {language} program that",
    "Implement a",
    "How do I {verb} a {data} in {language}",
    "Given a {data},",
    "Write a function that takes a {data}",
    "Finish this code:\n\ndef {verb}_",
    "Fix the bug:\n\n```python\ndef {verb}",
    "Create a {language} class",
]
_ARITHMETIC = [
    "{name} has {n} {things}",
    "{name} buys {n} {things} for $",
    "A shop sells {things}",
    "If {n}",
    "There are {n} {things}",
    "{name} earns ${n}",
    "A car travels {n}",
    "Solve for x: {n}",
    "What is {n}",
    "Find the",
    "A rectangle",
    "What is the probability",
    "Calculate",
    "{name} is {n} years",
    "A puzzle:",
]
_KINDS = [_KNOWLEDGE, _WRITING, _CODE, _ARITHMETIC]
_PERCENT_OF_KIND = [35, 25, 20, 20]


def opening(rng: random.Random) -> str:
    """The first words of a random prompt."""
    (templates,) = rng.choices(_KINDS, weights=_PERCENT_OF_KIND)
    fillers = {name: rng.choice(words) for name, words in FILLERS.items()}
    return rng.choice(templates).format(n=rng.randint(2, 120), **fillers)
