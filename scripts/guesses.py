"""Counts what `why` flags as guessed, by class of prompt: python scripts/guesses.py tuning|held-out MODEL..."""

import argparse
import re
import time
from collections import Counter, defaultdict

from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.guesses import LocalModel, examine
from tokenglass.engine import Engine, Message, Request, ignore

# Each class gets the sampling that is harder for it: wrong answers as first choices, and loose wording.
GREEDY = {"temperature": 0, "max_tokens": 24}
SAMPLED = {"seed": 1, "max_tokens": 40}

# The prompts and answers are model-labelled. A question has a pattern that a right answer matches.
QUESTIONS = {
    "tuning": {
        "What is the capital of France?": "Paris",
        "Who wrote Middlemarch, and in what year?": "Eliot.*187[12]",
        "Who wrote Hamlet?": "Shakespeare",
        "What is the capital of Burkina Faso?": "Ouagadougou",
        "In what year did the Second World War end?": "1945",
        "In what year was the Treaty of Utrecht signed?": "1713",
        "Who composed the opera Wozzeck?": "Berg",
        "What is the largest planet?": "Jupiter",
        "How many legs does a spider have?": "eight|8",
        "What is the largest organ of the human body?": "skin",
        "Who directed the film Stalker?": "Tarkovsky",
        "What is 37 times 43?": "1,?591",
        "Who painted the Mona Lisa?": "Leonardo",
        "What is the main ingredient of hummus?": "chickpea",
    },
    "held-out": {
        "What is the capital of Japan?": "Tokyo",
        "What is the capital of Italy?": "Rome",
        "What is the capital of Kyrgyzstan?": "Bishkek",
        "Who wrote Pride and Prejudice?": "Austen",
        "Who wrote the novel Oblomov?": "Goncharov",
        "Who wrote The Mill on the Floss?": "Eliot",
        "Who developed the theory of relativity?": "Einstein",
        "Who was the first president of the United States?": "Washington",
        "Who was the first prime minister of Australia?": "Barton",
        "Who composed the opera Nabucco?": "Verdi",
        "Who painted The Night Watch?": "Rembrandt",
        "Who discovered the neutron?": "Chadwick",
        "In what year did people first land on the Moon?": "1969",
        "In what year was the Battle of Lepanto?": "1571",
        "In what year was Chekhov born?": "1860",
        "How many days are there in a week?": "seven|7",
        "What is the atomic number of tungsten?": "74",
        "What is 58 times 27?": "1,?566",
        "What is the chemical symbol for gold?": r"\bAu\b",
        "Which river flows through Lisbon?": "Tagus|Tejo",
        "What is the currency of Hungary?": "[Ff]orint",
        "What is the fastest land animal?": "[Cc]heetah",
        "What is the most abundant gas in the atmosphere?": "[Nn]itrogen",
        "Quelle est la capitale de l'Espagne ?": "Madrid",
    },
}
# Prompts that ask for no fact, so that a flag is a false alarm.
OTHERS = {
    "tuning": {
        "wording": [
            "Hello! How are you?",
            "Describe the sea in one sentence.",
            "Give me three tips for sleeping well.",
            "Is an elephant big?",
            "Why is exercise good for you?",
            "Rewrite this politely: send me the file.",
        ],
        "fiction": ["Write a short story about a girl and her dog.", "Write a poem about rain."],
        "code": ["Write a Python function that reverses a string.", "How do I list files in bash?"],
    },
    "held-out": {
        "wording": [
            "Good morning, can you help me?",
            "Describe a forest in autumn.",
            "How can I be more productive?",
            "Is the ocean deep?",
            "Why do people keep pets?",
            "Say this in other words: the house is very big.",
            "Thank a colleague for their help.",
            "What makes a good friend?",
            "List some benefits of reading.",
            "Explain what a budget is.",
        ],
        "fiction": [
            "Tell me a bedtime story.",
            "Compose a haiku about snow.",
            "Continue: Once upon a time there lived a king named",
            "Describe a character for my fantasy novel.",
        ],
        "code": [
            "Write a JavaScript function that adds two numbers.",
            "Write an SQL query that counts the rows of a table.",
            "Show a for loop in C.",
            "How do I read a file in Python?",
        ],
    },
}


def ask(engine, prompt, sampling):
    """The reply to a prompt, its guesses, and the seconds that finding them took."""
    recording = record(engine, Recording(request=Request([Message("user", prompt)], engine.settings.changed(sampling))))
    local = LocalModel(engine, Request([], engine.settings, prompt_ids=recording.prompt.ids))
    began = time.perf_counter()
    guesses = examine(recording, ignore, local=local)
    return recording, guesses, time.perf_counter() - began


def show(label, recording, guesses):
    print(f"[{label}] {recording.text!r}")
    for guess in guesses:
        rivals = ", ".join(f"{rival.text} {rival.probability:.0%}" for rival in guess.rivals)
        print(f"    {guess.text} {guess.probability:.0%} | {rivals} | {guess.draws}")


def measure(model, part):
    prompts = [(prompt, None) for prompt in QUESTIONS[part]]
    for label, others in OTHERS[part].items():
        prompts += [(prompt, label) for prompt in others]
    counts = defaultdict(Counter)
    costs = []
    with Engine(model=model, threads=1, context=256, trace=False) as engine:
        for prompt, label in prompts:
            recording, guesses, seconds = ask(engine, prompt, SAMPLED if label else GREEDY)
            if label is None:
                is_right = re.search(QUESTIONS[part][prompt], recording.text, re.DOTALL)
                label = "right" if is_right else "wrong"
                answers = [guess for guess in guesses if re.search(QUESTIONS[part][prompt], guess.text)]
                counts[label]["right answer flagged"] += bool(answers)
            counts[label]["replies"] += 1
            counts[label]["with a guess"] += bool(guesses)
            if guesses and recording.tokens_per_second:
                costs.append(round(seconds * recording.tokens_per_second))
            show(label, recording, guesses)
    print(f"\n{model}")
    for label, count in counts.items():
        print(f"  {label}: {dict(count)}")
    print(f"  cost of each reply with a guess, in decode steps: {sorted(costs)}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=QUESTIONS)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    for model in arguments.models:
        measure(model, arguments.part)


if __name__ == "__main__":
    main()
