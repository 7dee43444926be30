"""A command's input files: their blocks, their annotations, and the options that refer to them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import pandas as pd

from mbgpu._preprocessing.inputs import HIGHLY_VARIABLE, as_table
from mbgpu._validation.names import (
    are_names_in,
    find_name_indices,
    format_names,
    normalize_text,
    unify_labels,
    unite_names,
)
from mbgpu._validation.tables import check_layer
from mbgpu.cli.cluster import to_dask_array
from mbgpu.io.read import (
    Annotated,
    Choices,
    LabelledMatrix,
    describe_unmatched_options,
    get_axis_names,
    read_annotated,
    read_metadata,
)

_MAX_DEFAULT_COLOR_GROUPS = 16


def get_target_arguments(options: dict[str, Any]) -> list[str]:
    """Return the column names or file names in --labels and --response."""
    return list(filter(None, [options.get("labels"), *options.get("response", ())]))


def _match_files(name: str, paths: Sequence[Path]) -> set[Path]:
    """Return the `paths` that equal `name`, or else those with that file name or stem."""
    exact = {path for path in paths if path.resolve() == Path(name).resolve()}
    return exact or {path for path in paths if name in (path.name, path.name.partition(".")[0])}


def _resolve_file(name: str, paths: Sequence[Path]) -> Path:
    if len(matches := _match_files(name, paths)) != 1:
        raise click.UsageError(f"{name} does not name one of the input files.")
    return matches.pop()


def _split_scope(text: str, paths: Sequence[Path]) -> tuple[set[Path], list[str]]:
    """Split [FILE:]NAME,NAME into the files, which are empty without a FILE, and the names."""
    for index, character in enumerate(text):
        if index and character == ":" and (files := _match_files(text[:index], paths)):
            return files, [name.strip() for name in text[index + 1 :].split(",")]
    return set(), [name.strip() for name in text.split(",")]


def _get_scoped_names(path: Path, arguments: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Return the names in `arguments` of the form [FILE:]NAME,NAME that apply to `path`."""
    scopes = [_split_scope(text, paths) for text in arguments]
    return [name for files, names in scopes if path in files or not files for name in names]


def _get_long_columns(path: Path, arguments: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Return the columns of the --long that names `path`, or else of the one that names no file."""
    scopes = [_split_scope(text, paths) for text in arguments]
    matches = [names for files, names in scopes if path in files]
    matches = matches or [names for files, names in scopes if not files]
    if len(matches) > 1:
        raise click.UsageError(
            f"--long is specified {len(matches)} times for {path}. Prefix each with its file, as "
            f"in --long {path.name}:{','.join(matches[0])}."
        )
    return matches[0] if matches else []


def _has_layers(table: Any) -> bool:
    return hasattr(type(table), "layers")  # A DataFrame instance may have a column of that name.


def _get_shape(table: Any) -> tuple[int, ...]:
    return (table.X if isinstance(table, LabelledMatrix) else table).shape


def _align_annotations(annotations: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    """Reindex `annotations` by `names`. Absent and duplicated names get missing values."""
    if annotations.index.equals(names):
        return annotations
    is_unnamed = isinstance(annotations.index, pd.RangeIndex) and names.dtype.kind not in "iu"
    if is_unnamed and not are_names_in(annotations.index, names).all():  # Paired by position.
        has_same_length = len(names) == len(annotations)
        return annotations.set_axis(names) if has_same_length else pd.DataFrame(index=names)
    unique_rows = annotations[~annotations.index.duplicated(keep=False)]
    row_indices = find_name_indices(names, unique_rows.index)
    return unique_rows.reset_index(drop=True).reindex(row_indices).set_axis(names)


class Inputs:
    """The input blocks by name. Duplicate names are prefixed with their parent directory."""

    def __init__(self, options: dict[str, Any], add_note: Callable[[str], None]) -> None:
        self.options = options
        self.add_note = add_note
        self.blocks: dict[str, Annotated] = {}
        self.paths: dict[str, Path] = {}
        entries = self._read_blocks()
        names = [name for name, _, _ in entries]
        for number, (name, path, block) in enumerate(entries, 1):
            if names.count(name) > 1:
                name = f"{path.resolve().parent.name}-{name}"
            if name in self.blocks:
                name = f"{name}-{number}"
            self.blocks[name] = block
            self.paths[name] = path
            shape = " x ".join(f"{size:,}" for size in _get_shape(block.table))
            click.echo(f"Read {name}: {shape}")
            for note in block.notes:
                add_note(note)
            if block.seems_transposed:
                add_note(
                    f"{path}: its rows are read as samples. If they are features, --transpose it."
                )
        self.tables = {name: block.table for name, block in self.blocks.items()}

    def _read_blocks(self) -> list[tuple[str, Path, Annotated]]:
        """Return each block's name, path and content. Raise if an option matches no file."""
        paths = self.options["files"]
        choices = {path: self._build_choices(path) for path in paths}
        is_backed = bool(self.options.get("backed"))
        entries = [
            (name, path, block)
            for path in paths
            for name, block in read_annotated(path, choices[path], backed=is_backed).items()
        ]
        for file_choices in choices.values():
            # The targets need not be in any block's file.
            file_choices.matched_patterns |= set(get_target_arguments(self.options))
        if unused := describe_unmatched_options(list(choices.values())):
            raise ValueError(f"No file has a {unused}.")
        return entries

    def _is_transposed(self, path: Path) -> bool:
        """Return whether --transpose names `path`, which contains blocks or labels."""
        paths = self.options["files"]
        arguments = [self.options.get("metadata"), *get_target_arguments(self.options)]
        label_paths = [Path(text) for text in arguments if text and Path(text).exists()]
        return path in [
            _resolve_file(name, paths if _match_files(name, paths) else label_paths)
            for name in self.options["transpose"]
        ]

    def _build_choices(self, path: Path) -> Choices:
        options = self.options
        paths = options["files"]
        has_header, has_no_header = (
            path in [_resolve_file(name, paths) for name in options[option]]
            for option in ("header", "no_header")
        )
        if has_header and has_no_header:
            raise click.UsageError(f"{path} is named by both --header and --no-header.")
        annotations = _get_scoped_names(path, options["annotations"], paths)
        return Choices(
            transpose=self._is_transposed(path),
            sample_names=options["sample_names"],
            header=has_header if has_header or has_no_header else None,
            # A target must not be read as a feature, even if it is a numeric column.
            annotations=annotations + get_target_arguments(options),
            as_data=_get_scoped_names(path, options["as_data"], paths),
            columns=_get_scoped_names(path, options["columns"], paths),
            long=_get_long_columns(path, options["long"], paths),
            sheets=_get_scoped_names(path, options["sheets"], paths),
        )

    def resolve_block_names(self, arguments: Sequence[str]) -> list[str]:
        """Return the blocks that `arguments` refer to, by block name or by file."""
        paths = list(self.paths.values())
        files = [_resolve_file(name, paths) for name in arguments if name not in self.paths]
        return [name for name, path in self.paths.items() if name in arguments or path in files]

    def parse_layers(self) -> dict[str, str | None]:
        """Return each block's layer, from --layer [BLOCK:]NAME."""
        layers: dict[str, str | None] = dict.fromkeys(self.tables)
        layered_names = [name for name, table in self.tables.items() if _has_layers(table)]
        for text in self.options["layer"]:
            scope, _, layer = text.rpartition(":")
            names = self.resolve_block_names([scope]) if scope else layered_names or self.tables
            for name in names:
                available = self.tables[name].layers if name in layered_names else []
                check_layer(name, available, layer, "--layer BLOCK:NAME applies to one block.")
                layers[name] = layer
        return layers

    def parse_keep(self) -> Any:
        """Return an estimator's `keep`, from --keep [BLOCK:]N or [BLOCK:]N,N,..."""
        default_counts: Any = None
        block_counts: dict[str, Any] = {}
        for text in self.options["keep"]:
            scope, _, numbers = text.rpartition(":")
            tokens = [token.strip() for token in numbers.split(",")]
            if not all(token.isdecimal() and int(token) for token in tokens):
                raise click.UsageError(
                    "--keep requires positive integers, such as 15, 8,25 or rna:8,25; "
                    f"got {text!r}."
                )
            counts = list(map(int, tokens)) if len(tokens) > 1 else int(tokens[0])
            if scope:
                block_counts |= dict.fromkeys(self.resolve_block_names([scope]), counts)
            elif default_counts is None:
                default_counts = counts
            else:
                raise click.UsageError(
                    "Specify which block each --keep applies to, as in --keep rna:15."
                )
        shares_columns = self.options.get("shared") == "columns"
        if not block_counts and (isinstance(default_counts, int) or shares_columns):
            return default_counts
        return dict.fromkeys(self.tables, default_counts) | block_counts

    def get_selection(self, block_names: Sequence[str]) -> dict[str, Any]:
        """Return the `layer` and `mask_var` parameters of an estimator with these `block_names`."""
        layers = dict(zip(block_names, self.parse_layers().values(), strict=True))
        return {
            "layer": layers if any(layers.values()) else None,
            "mask_var": None if self.options["all_features"] else HIGHLY_VARIABLE,
        }

    def distribute_tables(self, tables: dict[Any, Any], **selection: Any) -> dict[Any, Any]:
        """Return `tables` with Dask arrays as values if --scheduler is set, otherwise unchanged."""
        if not self.options["scheduler"]:
            return tables
        selected = [as_table(name, table, **selection) for name, table in tables.items()]
        return {
            table.name: table._replace(values=to_dask_array(table.values)) for table in selected
        }

    def get_annotations(self, axis: str, names: pd.Index, *block_names: str) -> pd.DataFrame:
        """Return the annotations of `names` along `axis`, which is "samples" or "features".

        They come from `block_names`, or from all blocks. The first non-missing value is used.
        """
        columns: dict[Any, pd.Series] = {}
        for block_name in block_names or self.blocks:
            if (table := getattr(self.blocks[block_name], axis)) is not None:
                for key, values in _align_annotations(table, names).items():
                    merged = columns.setdefault(key, values)
                    if merged is not values and merged.hasnans:
                        columns[key] = merged.astype(object).where(merged.notna(), values.array)
        return pd.DataFrame({key: values.array for key, values in columns.items()}, names)

    @cached_property
    def _sample_names(self) -> pd.Index:
        """The union of the blocks' sample names, or a RangeIndex if no block has names."""
        indexes = [get_axis_names(table, "samples") for table in self.tables.values()]
        named_indexes = [index for index in indexes if not isinstance(index, pd.RangeIndex | None)]
        if named_indexes:
            return unite_names(named_indexes)
        return pd.RangeIndex(max(_get_shape(table)[0] for table in self.tables.values()))

    def read_sample_table(self, path: Path, *, allow_positional: bool = False) -> pd.DataFrame:
        """Read the table at `path`, aligned to the samples of all blocks.

        Unnamed samples are paired with its rows by position, which requires `allow_positional`.
        """
        samples = self._sample_names
        has_names = not isinstance(samples, pd.RangeIndex)
        if not (has_names or allow_positional):
            raise ValueError(f"The samples have no names to match with the rows of {path}.")
        table = read_metadata(
            path,
            samples if has_names else None,
            # In a workbook with blocks and metadata, --transpose refers to the blocks.
            transpose=path not in self.paths.values() and self._is_transposed(path),
            sheet=self.options["metadata_sheet"] if path == self.options["metadata"] else None,
        )
        if has_names:
            if (find_name_indices(samples, table.index.unique(), str(path)) < 0).all():
                raise ValueError(f"{path} has none of the samples ({format_names(samples, 3)}).")
            return _align_annotations(table, samples)
        if len(table) != len(samples):
            raise ValueError(
                f"{path} has {len(table):,} rows for {len(samples):,} unnamed samples."
            )
        self.add_note(f"The samples have no names, and are paired with {path} by position.")
        return table.set_axis(samples)

    @cached_property
    def metadata(self) -> pd.DataFrame:
        """--metadata and the input files' annotations, for the samples of all blocks."""
        annotations = self.get_annotations("samples", self._sample_names)
        if (path := self.options["metadata"]) is None:
            if self.options.get("metadata_sheet"):
                raise click.UsageError("--metadata-sheet requires --metadata.")
            return annotations
        metadata = self.read_sample_table(path)
        annotations = annotations.drop(columns=metadata.columns, errors="ignore")
        return pd.concat([metadata, annotations], axis=1)

    def get_groups(self) -> pd.Series | None:
        """Return the --groups column. Also validate --color, which is used only after the fit."""
        self.get_color()
        name = self.options["groups"]
        return None if name is None else self.find_column("groups", name).dropna()

    def get_color(self) -> pd.Series | None:
        """Return the --color column; by default the first with few distinct values."""
        metadata = self.metadata
        if self.options["color"] is not None:
            return self.find_column("color", self.options["color"]).dropna()
        candidates = [
            name for name in metadata if 2 <= metadata[name].nunique() <= _MAX_DEFAULT_COLOR_GROUPS
        ]
        if not candidates and self.options["metadata"]:
            candidates = list(metadata)
        return metadata[candidates[0]] if candidates else None

    def find_column(self, option: str, column_name: str) -> pd.Series:
        """Return the metadata column `column_name`, falling back to a case-insensitive match."""
        metadata = self.metadata
        if metadata.columns.empty:
            raise click.UsageError(f"--{option} names a column of --metadata, which is missing.")
        matches = [name for name in metadata if name == column_name] or [
            name
            for name in metadata
            if normalize_text(str(name)).casefold() == normalize_text(column_name).casefold()
        ]
        if not matches:
            source = self.options["metadata"] or "The samples' annotation"
            raise ValueError(
                f"{source} has no column {column_name!r}; it has "
                f"{format_names(list(metadata), 30)}."
            )
        return unify_labels(metadata[matches[0]])
