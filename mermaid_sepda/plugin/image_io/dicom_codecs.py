"""A pydicom plugin that decodes the JPEG variants that Pillow lacks or fails on, with imagecodecs."""

from functools import cache
from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

CODECS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls_decode"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "jpeg2k_decode"),
}
DECODER_DEPENDENCIES = dict.fromkeys(CODECS, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in CODECS


def decode(frame: bytes, runner: Any) -> bytes:
    import imagecodecs

    kind, spare = "ui"[runner.pixel_representation], runner.bits_allocated - runner.bits_stored
    pixels = getattr(imagecodecs, CODECS[runner.transfer_syntax])(frame).astype(f"<{kind}{runner.bits_allocated // 8}")
    runner.set_option("planar_configuration", 0)
    return bytes((pixels << spare >> spare).tobytes())  # JPEG knows no sign, so it is in the highest bit stored


@cache
def register() -> None:
    for syntax in CODECS:
        get_decoder(syntax).add_plugin(__package__ or __name__, (__name__, "decode"))
