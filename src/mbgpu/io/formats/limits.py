"""Size limits, which the readers check before they allocate memory."""

import zipfile

from mbgpu.io.formats.base import TableError

MAX_LINE_LENGTH = 50_000_000  # In characters.
MAX_QUOTED_CELL_LENGTH = 1_000_000  # In characters.
MAX_TEXT_COLUMNS = 5_000_000
MAX_TEXT_LINES = 10_000_000
MAX_EMPTY_ROWS = 2_000_000  # Exceeds Excel's row limit.
MAX_METADATA_COLUMNS = 20_000
MAX_COMMENT_LINES = 100_000
MAX_MATRIX_DIMENSION = 50_000_000
MAX_EMPTY_CELLS = 30_000_000  # Within a sheet's used range, or absent from a long table.
# Counts with 99% zeros compress about 60 to 1, and one repeated byte 1,000 to 1.
MAX_COMPRESSION_RATIO = 400
# The compression ratio is not checked up to these decompressed sizes.
MAX_UNCHECKED_TEXT_BYTES = 32_000_000
MAX_UNCHECKED_ARRAY_BYTES = 400_000_000

_DEFAULT_HINT = "If the file is valid, save only its table, or save it as .h5ad."


def check_count(count: int, limit: int, description: str, hint: str = _DEFAULT_HINT) -> None:
    """Raise if `count` exceeds `limit`. `description` is a plural noun, such as "columns"."""
    if count > limit:
        raise TableError(
            f"the file has more than {limit:,} {description}, which is the limit. {hint}"
        )


def check_compression_ratio(
    decompressed_bytes: int, stored_bytes: int, max_unchecked_bytes: int
) -> None:
    """Raise if `decompressed_bytes` exceeds both `max_unchecked_bytes` and the ratio's limit."""
    if decompressed_bytes > max(max_unchecked_bytes, MAX_COMPRESSION_RATIO * stored_bytes):
        raise TableError(
            f"the file decompresses to more than {MAX_COMPRESSION_RATIO} times its size, which is "
            "the limit. If the file is valid, save it without compression."
        )


def check_archive(archive: zipfile.ZipFile, max_unchecked_bytes: int) -> None:
    """Check the compression ratio that the members of `archive` declare."""
    members = archive.infolist()
    decompressed_bytes = sum(member.file_size for member in members)
    stored_bytes = sum(member.compress_size for member in members)
    check_compression_ratio(decompressed_bytes, stored_bytes, max_unchecked_bytes)
