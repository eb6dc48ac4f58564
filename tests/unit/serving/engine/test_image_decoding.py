import numpy as np
import pytest
from PIL import ExifTags, Image

from modelserver_serving.engine.image_decoding import decode_image
from modelserver_serving.runners.interface import InvalidInputError
from tests.support.vision import encoded

MAX_PIXELS = 2**22


def upright():
    """Return a picture that is red on the left, and white on the right."""
    picture = Image.new("RGB", (64, 32), "white")
    picture.paste("red", (0, 0, 32, 32))
    return picture


def with_transparent_black_for_white():
    picture = Image.new("RGBA", (64, 32), (0, 0, 0, 0))
    picture.paste("red", (0, 0, 32, 32))
    return picture


def turned(file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(upright().transpose(Image.Transpose.ROTATE_90), file_format, exif=exif)


def animated(file_format):
    return encoded(upright(), file_format, save_all=True, append_images=[Image.new("RGB", (64, 32), "blue")])


FILES = {
    **{name: encoded(upright(), name) for name in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"turned {name}": turned(name) for name in ("PNG", "JPEG", "WEBP")},
    **{f"transparent {name}": encoded(with_transparent_black_for_white(), name) for name in ("PNG", "WEBP", "GIF")},
    **{f"animated {name}": animated(name) for name in ("PNG", "WEBP", "GIF", "MPO")},
    "CMYK": encoded(upright().convert("CMYK"), "JPEG"),
    "progressive": encoded(upright(), "JPEG", progressive=True),
    "palette": encoded(upright().convert("P"), "PNG"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_what_a_person_sees(name):
    pixels = decode_image(FILES[name], MAX_PIXELS)
    assert pixels.shape == (32, 64, 3)
    assert pixels[16, [8, 56]].ravel().tolist() == pytest.approx([255, 0, 0, 255, 255, 255], abs=8)


def test_sixteen_bits_of_gray_keep_their_shades():
    file = encoded(Image.fromarray(np.array([[0, 2**14, 2**15, 2**16 - 1]], np.uint16)))
    assert decode_image(file, MAX_PIXELS)[0, :, 0].tolist() == [0, 64, 128, 255]


@pytest.mark.parametrize("name", ["PNG", "turned JPEG"])
def test_large_picture_is_scaled_down_in_proportion(name):
    assert decode_image(FILES[name], 32 * 16).shape == (16, 32, 3)


@pytest.mark.parametrize(
    ("size", "code"), [((5001, 5000), "image_too_large"), ((201, 1), "invalid_image")], ids=["area", "proportion"]
)
def test_size_is_refused_from_the_header_alone(size, code):
    header = encoded(Image.new("1", size))[:60]
    with pytest.raises(InvalidInputError, match=f"{size[0]}x{size[1]}") as caught:
        decode_image(header, MAX_PIXELS)
    assert caught.value.code == code


@pytest.mark.parametrize("name", FILES)
def test_damaged_file_is_read_or_refused_and_raises_nothing_else(name):
    random = np.random.default_rng(0)
    refusals = 0
    for _ in range(40):
        file = bytearray(FILES[name][: random.integers(20, 2 * len(FILES[name]))])
        file[random.integers(len(file))] = random.integers(256)
        try:
            assert decode_image(bytes(file), 2**12).shape[2] == 3
        except InvalidInputError:
            refusals += 1
    assert refusals
