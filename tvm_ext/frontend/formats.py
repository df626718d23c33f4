"""Telling a file's format from its content."""

import enum
import re

from tvm_ext.frontend.errors import Refusal

HEAD_BYTES = 65536  # all that `identify` looks at
_EXPORT = "Export the model with torch.onnx.export, and give that file."
_UNPACK = "Unpack it, and give the model inside."
_CONVERT = "Convert the model to ONNX or TFLite."
_NO_MODELS = (
    (
        rb"version https://git-lfs",
        'a Git LFS pointer, not the model. Fetch it with "git lfs pull".',
    ),
    (rb"/annex/objects/", 'a git-annex pointer, not the model. Fetch it with "git annex get".'),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml.{0,200}<html)",
        "an HTML page, not a model. Download the raw file, not the page that shows it.",
    ),
    (rb"PK\x03\x04.{26}[^\0]{0,200}/data\.pkl", f"a PyTorch checkpoint. {_EXPORT}"),
    (rb"\x80[\x02-\x05].{0,9}\x8a\x0al\xfc\x9cF", f"a PyTorch checkpoint. {_EXPORT}"),
    (rb"\x80[\x02-\x05][\x95c}\](]", f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (rb"PK(\x03\x04|\x05\x06)", f"a zip archive. {_UNPACK}"),
    (rb"\x1f\x8b\x08|\xfd7zXZ|BZh[1-9]|\x28\xb5\x2f\xfd", f"a compressed file. {_UNPACK}"),
    (rb".{257}ustar", f"a tar archive. {_UNPACK}"),
    (rb"\x89HDF", f"an HDF5 file, such as a Keras model. {_CONVERT}"),
    (rb"GGUF", f"a GGUF file. {_CONVERT}"),
    (rb'.{4}\0{4}\{"', f"a safetensors file, which has weights but no graph. {_EXPORT}"),
    (rb".{4}ORTM", "in ONNX Runtime's own format. Give the .onnx file that it was made from."),
    (rb"\x7fELF", "a compiled library. Give the model that it was made from."),
)


class Format(enum.Enum):
    ONNX = "ONNX model"
    TFLITE = "TFLite model"
    RELAY = "Relay text"


def identify(content: bytes) -> Format:
    if not content:
        raise Refusal("the file is empty. Download or export the model again.")
    if content[4:8] == b"TFL3":
        return Format.TFLITE
    head = content[:HEAD_BYTES]
    for pattern, message in _NO_MODELS:
        if re.match(pattern, head, re.DOTALL):
            raise Refusal(f"this is {message}")
    if head[0] == 0x08:  # protobuf's tag of ir_version, the first field of every ONNX model
        return Format.ONNX
    if re.search(r"#\[version|\bdef\s+@|\bfn\s*\(|\bfree_var\b", decode(head, errors="ignore")):
        return Format.RELAY
    raise Refusal(f"this is not an ONNX model, a TFLite model or Relay text. {_CONVERT}")


def decode(content: bytes, *, errors: str = "strict") -> str:
    wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    return content.decode("utf-16" if wide else "utf-8-sig", errors)
