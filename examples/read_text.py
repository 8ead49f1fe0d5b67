"""Reads the text in images with RapidOCR, a package written for ONNX Runtime, whose three models run on fusewright.

    pip install rapidocr
    python examples/read_text.py [image ...]

Without an image it draws one. ONNX Runtime need not be installed.
"""

import sys
import time

from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

import fusewright.onnxruntime


def drawn(*lines: str) -> Image.Image:
    image = Image.new("RGB", (640, 60 * len(lines) + 20), "white")
    for place, line in enumerate(lines):
        ImageDraw.Draw(image).text((20, 20 + 60 * place), line, "black", ImageFont.load_default(32))
    return image


def main() -> None:
    fusewright.onnxruntime.install()  # the one line that is not RapidOCR's ordinary use
    read = RapidOCR(params={"Global.log_level": "error"})
    for image in sys.argv[1:] or [drawn("The train leaves at 9:40", "from platform 12")]:
        started = time.perf_counter()
        result = read(image)
        for text, score in zip(result.txts or (), result.scores or (), strict=True):
            print(f"{score:5.2f}  {text}")
        print(f"({time.perf_counter() - started:.2f} s)")


if __name__ == "__main__":
    main()
