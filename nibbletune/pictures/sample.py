"""A built-in picture, for checks that must hold none of the user's data."""

from PIL import Image, ImageDraw

QUESTION = "What shapes are in this picture?"
ANSWER = "A red circle, a blue square and a green triangle."


def built_in() -> Image.Image:
    """Runs record what their models make of it, so it must never change."""
    image = Image.new("RGB", (384, 256), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((24, 24, 144, 144), "red")
    draw.rectangle((224, 40, 344, 160), "blue")
    draw.polygon([(112, 240), (176, 136), (240, 240)], "green")
    return image
