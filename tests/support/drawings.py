"""Simple drawings, and a question about them for a trained model."""

from PIL import Image, ImageDraw

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "blue", "green", "orange", "purple")


def drawing(number):
    image = Image.new("RGB", (640, 480), "white")
    pen, shift = ImageDraw.Draw(image), 7 * number
    pen.ellipse((60 + shift, 130, 280 + shift, 350), fill=COLOURS[number % 5])
    pen.rectangle((380, 150 - shift, 560, 330 - shift), fill=COLOURS[(number + 1) % 5])
    return image


def asked_about(processor, question="What colour is the circle?"):
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    chat = [{"role": "user", "content": parts}]
    return processor.apply_chat_template(chat, add_generation_prompt=True)
