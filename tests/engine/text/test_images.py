import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image as pillow

from support import seeing
from tokenglass.engine import InputError, Message, Text, read_image
from tokenglass.engine.text import template
from tokenglass.engine.text.media import MEDIA_MARKER
from tokenglass.engine.text.requests import read_messages_file


@pytest.fixture
def clean(tmp_path):
    return pillow.open(seeing.noise(tmp_path / "clean.png", size=(96, 64))).convert("RGB")


def turned(picture, path):
    exif = pillow.Exif()
    exif[0x0112] = 6  # the orientation
    exif[0x010F] = "a camera's secret"
    picture.transpose(pillow.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)
    return picture


def clear(picture, path, mode="RGBA"):
    """Transparent pixels hold black, which must not show."""
    holed = picture.convert("RGBA")
    holed.paste((0, 0, 0, 0), (0, 0, 32, 32))
    (holed.quantize() if mode == "P" else holed).save(path, lossless=True)
    shown = picture.copy()
    shown.paste("white", (0, 0, 32, 32))
    return shown


def deep(picture, path):
    pillow.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257).save(path)
    return picture.convert("L")


def saved(mode, **options):
    def save(picture, path):
        picture.convert(mode, palette=pillow.Palette.ADAPTIVE).save(path, **options)
        return picture.convert("L") if mode == "L" else picture

    return save


KINDS = {
    "turned.jpg": turned,
    "turned.png": turned,
    "clear.png": clear,
    "clear.webp": clear,
    "palette.png": lambda picture, path: clear(picture, path, "P"),
    "deep.png": deep,
    "deep.tiff": deep,
    "grey.jpg": saved("L", quality=100),
    "cmyk.jpg": saved("CMYK", quality=100),
    "plain.webp": saved("RGB", lossless=True),
    "plain.gif": saved("P"),
    "misnamed.jpg": saved("RGB", format="PNG"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_picture_as_people_have_it_gives_the_clean_pixels_here_and_to_a_server(name, clean, tmp_path):
    wanted = np.asarray(KINDS[name](clean, tmp_path / name).convert("RGB"), int)
    image = read_image(tmp_path / name)
    data = base64.b64decode(image.url().partition(",")[2])
    sent = pillow.open(io.BytesIO(data))
    assert (image.size, sent.mode, b"secret" in data) == ((96, 64), "RGB", False)
    assert image.url().startswith(f"data:image/{sent.format.lower()};") and sent.format in ("PNG", "JPEG")
    assert max(np.abs(np.asarray(each, int) - wanted).max() for each in (image.pixels(), sent)) <= 4


def test_an_animation_says_that_only_its_first_frame_is_seen(clean, tmp_path):
    clean.save(tmp_path / "a.gif", save_all=True, append_images=[clean.rotate(180)])
    assert read_image(tmp_path / "a.gif").notice == "a.gif has 2 frames, and the model sees the first."


def claiming(data, side):
    head = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"%PDF-1.4 hello", "not an image in a known format"),
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "damaged image"),
        (lambda data: claiming(data, 9000), "9000×9000, over the limit of 64 million pixels"),
        (lambda data: claiming(data, 90000), "over the limit of 64 million pixels"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(spoil, cause, tmp_path):
    path = seeing.noise(tmp_path / "a.png")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"a.png .*{cause}"):
        read_image(path)


def test_a_messages_file_takes_files_and_data_in_every_spelling_and_no_web_address(tmp_path):
    path = seeing.noise(tmp_path / "a b.png")
    image = read_image(path)
    encoded = base64.b64encode(image.data).decode()
    text = {"type": "text", "text": "Hi"}

    def read(**message):
        file = tmp_path / "m.json"
        file.write_text(json.dumps([{"role": "user", **message}]))
        messages, _ = read_messages_file(file, print)
        return messages[0]

    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (image.url(), "a b.png", path.as_uri())]
    parts += [{"type": "image", "path": str(path)}, {"type": "image", "source": {"type": "base64", "data": encoded}}]
    for message in (*(read(content=[part, text]) for part in parts), read(content="Hi", images=[encoded])):
        assert (message.parts[0].digest, message.parts[1:], message.content) == (image.digest, (Text("Hi"),), "Hi")
    with pytest.raises(InputError, match="never fetched"):
        read(content="Hi", images=["https://localhost/a.png"])
    for url, cause in {"https://localhost/a.png": "never fetched", "data:image/png;base64,AAAA": "data: URL"}.items():
        with pytest.raises(InputError, match=f"message 1: .*{cause}"):
            read(content=[{"type": "image_url", "image_url": {"url": url}}])


def test_every_public_template_keeps_an_image_once_and_loses_its_own_placeholder(templates, tmp_path):
    asked = seeing.asking(seeing.noise(tmp_path / "a.png"), "QUESTION")
    for name, source in templates.items():
        plain, text = (template.render(source, [each]) for each in (Message("user", "QUESTION"), asked))
        assert len(MEDIA_MARKER.findall(text)) == plain.count("QUESTION"), name
        assert "".join(MEDIA_MARKER.sub("", text).split()) == "".join(plain.split()), name
