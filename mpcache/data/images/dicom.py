"""Reading a DICOM image as a viewer shows it: rescaled, windowed, and with MONOCHROME1 inverted."""

import hashlib
import io
from dataclasses import replace
from typing import Any

import numpy as np

from mpcache.data.formats import UnreadableImageError, require_pixels_within_limit
from mpcache.data.images.rgb import Decoded, UsedRange, from_values, to_eight_bits, used_range
from mpcache.errors import import_extra
from mpcache.specs import Decoding

# By transfer syntax: 12-bit JPEG, two of lossless JPEG, and two of JPEG-LS.
DECODERS = {
    f"1.2.840.10008.1.2.4.{n}": "jpeg8_decode" if n < 80 else "jpegls_decode" for n in (51, 57, 70, 80, 81)
}


def open_dicom(data: bytes) -> Any:
    pydicom = import_extra("pydicom", "dicom", "a DICOM image", UnreadableImageError)
    scan = pydicom.dcmread(io.BytesIO(data), force=True)
    if not (scan.get("Rows") and scan.get("Columns")):
        raise UnreadableImageError("a DICOM file that is damaged, or holds no image")
    require_pixels_within_limit(scan.Rows * scan.Columns)
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise UnreadableImageError("a DICOM file of several frames; save each in a file of its own")
    return scan


def patient_hash(scan: Any) -> str:
    """Stands for the patient or, if the file names none, the study. The id itself is never stored."""
    subject = str(scan.get("PatientID") or scan.get("StudyInstanceUID") or "").strip().casefold()
    return subject and hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:12]


def lacks_window(scan: Any) -> bool:
    """Whether the image is grey, and does not say which of its values to show."""
    _lift_frame_settings(scan)
    is_grey = scan.get("PhotometricInterpretation", "").startswith("MONOCHROME")
    return is_grey and not (_stored_window(scan) or scan.get("VOILUTSequence"))


def decode_dicom(scan: Any, decoding: Decoding) -> Decoded:
    from pydicom import pixels

    used = None
    values = _stored_values(scan)
    kind = scan.PhotometricInterpretation  # YBR has become RGB
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, scan)[:, :, :3]
        shown = to_eight_bits(values, None)
    elif values.ndim == 3:
        shown = to_eight_bits(values, (0, 2**scan.BitsStored - 1))
    else:
        shown, used = _grey_levels(scan, values, decoding)
    if kind == "MONOCHROME1" or scan.get("PresentationLUTShape") == "INVERSE":
        shown = 255 - shown
    decoded = from_values(np.atleast_3d(shown), False, 1, replace(decoding, window=None))
    return decoded._replace(used_range=used)


def _stored_values(scan: Any) -> np.ndarray:
    """pydicom needs a plugin for the lossless JPEG of most scanners, which imagecodecs can decode."""
    decoder = DECODERS.get(scan.file_meta.get("TransferSyntaxUID"))
    if not decoder or scan.SamplesPerPixel > 1:
        return scan.pixel_array
    import imagecodecs
    from pydicom.encaps import get_frame

    values = getattr(imagecodecs, decoder)(get_frame(scan.PixelData, 0, number_of_frames=1)).astype(np.int32)
    unused = 32 - scan.BitsStored
    return values << unused >> unused if scan.PixelRepresentation else values  # this restores the sign


def _lift_frame_settings(scan: Any) -> None:
    """An enhanced file keeps its rescale and window in groups. Move them to where others have them."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (scan.get(groups) or [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for settings in (group.get(name) or [])[:1]:
                    scan.update(settings)


def _grey_levels(scan: Any, stored: np.ndarray, decoding: Decoding) -> tuple[np.ndarray, UsedRange | None]:
    """Use --window, else the file's first window or table, else the image's own darkest and brightest."""
    from pydicom import pixels

    _lift_frame_settings(scan)
    if scan.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, scan).astype(np.float32)
    else:
        slope, intercept = (_first(scan.get(name)) for name in ("RescaleSlope", "RescaleIntercept"))
        values = stored.astype(np.float32) * (slope or 1) + (intercept or 0)
    if lacks_window(scan):
        padding = scan.get("PixelPaddingValue")  # such as the corners outside a CT's circle
        known = values[stored != padding] if (stored != padding).any() else values
        low = float(known.min())
        width = float(np.ptp(known)) or 1
        used = used_range(values, has_window=True, shown=width)
        return to_eight_bits(values, decoding.window or (low, low + width)), used
    if decoding.window:
        return to_eight_bits(values, decoding.window), None
    if window := _stored_window(scan):
        centre, width = window
        function = scan.get("VOILUTFunction") or "LINEAR"
        if function == "SIGMOID":
            return to_eight_bits(np.tanh(2 * (values - centre) / width), (-1, 1)), None
        low = centre - width / 2
        return to_eight_bits(values, (low, low + max(width - (function == "LINEAR"), 1e-3))), None
    looked_up = pixels.apply_voi(values.round().astype(np.int32), scan).astype(np.float32)
    return to_eight_bits(looked_up, (0, 2 ** scan.VOILUTSequence[0].LUTDescriptor[2] - 1)), None


def _stored_window(scan: Any) -> tuple[float, float] | None:
    centre = _first(scan.get("WindowCenter"))
    width = _first(scan.get("WindowWidth"))
    return (centre, width) if centre is not None and width and width > 0 else None


def _first(value: Any) -> float | None:
    return None if value in (None, "") else float(np.ravel(value)[0])
