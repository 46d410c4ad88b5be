"""Write the bundled synthetic example, and a few requests that are not in it.

python demo/make_data.py
"""

import json
import random
from pathlib import Path

PEOPLE = [
    "Ana",
    "Ben",
    "Chloe",
    "Dev",
    "Elif",
    "Femi",
    "Greta",
    "Hugo",
    "Ines",
    "Jonas",
    "Kai",
    "Lena",
    "Mateo",
    "Nora",
    "Omar",
    "Priya",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Accra", "Delhi", "Quito", "Berlin", "Sydney", "Madrid", "Toronto"]
ROOMS = ["kitchen", "bedroom", "garage", "office", "hallway", "attic", "bathroom", "cellar"]
ITEMS = ["apples", "eggs", "lemons", "onions", "carrots", "candles", "batteries", "towels", "peppers", "bagels"]
VALUES: dict[str, list[str] | list[int]] = {
    "person": PEOPLE,
    "day": DAYS,
    "city": CITIES,
    "room": ROOMS,
    "item": ITEMS,
    "state": ["on", "off"],
    "minutes": list(range(2, 91)),
    "count": list(range(2, 25)),
}
REQUESTS = {
    "timer": ["Set a timer for {minutes} minutes.", "Wake me in {minutes} minutes", "I need a {minutes} minute timer"],
    "weather": [
        "What's the weather in {city} on {day}?",
        "Will it rain in {city} on {day}?",
        "Forecast for {city}, {day}",
    ],
    "call": ["Call {person} on {day}.", "Remind me to phone {person} on {day}", "I should ring {person} this {day}"],
    "lights": [
        "Turn {state} the {room} lights.",
        "Switch the light {state} in the {room}",
        "Lights {state} in the {room}",
    ],
    "buy": ["Add {count} {item} to my shopping list.", "We need {count} {item}", "Please buy {count} {item}"],
}
UNSEEN = [
    "Could you set a timer for 95 minutes?",
    "Will it be sunny in Lisbon on Friday?",
    "Turn off the studio lights.",
    "Put 6 mangoes on my shopping list.",
]
ROWS = 320


def draw_rows() -> list[dict[str, str]]:
    """Distinct requests, each with its action as JSON."""
    chance = random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < ROWS:
        action = chance.choice(list(REQUESTS))
        pattern = chance.choice(REQUESTS[action])
        slots = {name: chance.choice(values) for name, values in VALUES.items() if "{" + name + "}" in pattern}
        answers[pattern.format(**slots)] = json.dumps({"action": action} | slots)
    return [{"question": question, "answer": answer} for question, answer in answers.items()]


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    here = Path(__file__).parent
    write_rows(here.parent / "nibbletune/data/example.jsonl", draw_rows())
    write_rows(here / "prompts.jsonl", [{"question": request} for request in UNSEEN])


if __name__ == "__main__":
    main()
