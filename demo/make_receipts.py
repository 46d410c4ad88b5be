"""Draw receipts, with questions about them. All is made up: the shops, the dates and the prices.

python demo/make_receipts.py receipts
"""

import argparse
import datetime
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIZE = 512
_NAMES = ("Maple", "Harbour", "Juniper", "Copper", "Willow", "Summit", "Meadow", "Lantern", "Orchard", "Pebble")
_TRADES = ("Market", "Grocer", "Pantry", "Deli", "Stores", "Foods")
_GOODS = ("Bread", "Milk", "Apples", "Rice", "Coffee", "Eggs", "Butter", "Soap", "Lentils", "Tea", "Honey", "Pasta")
_DATE_FORMATS = ("%d %b %Y", "%b %d, %Y", "%d.%m.%Y")
_TAX_RATE = 0.08
# The answers have a form of their own, which the receipts do not show and the model has to learn.
_QUESTIONS = {
    "shop": "Which shop is this from?",
    "date": "When was this bought?",
    "total": "What is the total?",
}


def draw_receipt(chance: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """A receipt, and the answer to each question."""
    shop = f"{chance.choice(_NAMES)} {chance.choice(_TRADES)}"
    date = datetime.date(2023, 1, 1) + datetime.timedelta(chance.randrange(1000))
    prices = {name: chance.randrange(59, 1500) for name in chance.sample(_GOODS, chance.randint(2, 5))}
    subtotal = sum(prices.values())
    total = subtotal + round(subtotal * _TAX_RATE)
    cash = total + -total % 1000
    sums = {"Subtotal": subtotal, "Tax": total - subtotal, "TOTAL": total, "Cash": cash, "Change": cash - total}

    image = Image.new("RGB", (SIZE, SIZE), (chance.randint(70, 150),) * 3)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(chance.randint(22, 26))
    left = chance.randint(30, 90)
    right = left + chance.randint(340, 390)
    draw.rectangle((left, 8, right, SIZE - 8), (255, 253, chance.randint(235, 255)))
    y = chance.randint(20, 40)
    for heading in (shop.upper(), date.strftime(chance.choice(_DATE_FORMATS))):
        draw.text(((left + right) / 2, y), heading, "black", font, anchor="ma")
        y += 36
    for lines in (prices, sums):
        draw.line((left + 20, y, right - 20, y), "gray")
        y += 12
        for name, cents in lines.items():
            draw.text((left + 20, y), name, "black", font)
            draw.text((right - 20, y), f"${cents / 100:.2f}", "black", font, anchor="ra")
            y += 33
    return image, {"shop": shop, "date": date.isoformat(), "total": f"{total / 100:.2f}"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--receipts", type=int, default=80)
    parser.add_argument("--questions", type=int, choices=(1, 2, 3), default=3, help="about each receipt")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    chance = random.Random(args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    with (args.folder / "metadata.jsonl").open("w") as file:
        for number in range(args.receipts):
            image, answers = draw_receipt(chance)
            name = f"{number:04}.png"
            image.save(args.folder / name)
            for field in chance.sample(list(_QUESTIONS), args.questions):
                row = {"file_name": name, "question": _QUESTIONS[field], "answer": answers[field]}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
