"""Classifying a table's columns as names, data or annotations, by their headings."""

import re
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from mbgpu._validation.names import format_names
from mbgpu.io.formats.base import Choices, TableError, compile_pattern
from mbgpu.io.formats.cells import is_text, quote_cell, search_names

# The following regular expressions match the output of `normalize_heading`.
_ID_SUFFIX = r"s? ?(?:ids?|names?|no|nr|number|code)?"
_FEATURE_HEADING = (
    rf"(?:gene|feature|probe|probe ?set|otu|asv|taxon|variable){_ID_SUFFIX}"
    r"|(?:gene|hugo|hgnc) symbols?|id ref|clade name|composite element ref|protein group"
    r"|pathway|gene family"
    r"|(?:majority protein|protein|transcript|target|metabolite|compound) (?:ids?|name)"
    r"|(?:wavelength|wavenumber|raman shift|chemical shift)s?(?: .*)?"
)
_SAMPLE_HEADING = r"(?:sample|subject|patient) ?(?:id|name|no|number)?|id"
_NAME_HEADING = (
    r"(?:sample|subject|patient|participant|individual|specimen|animal|mouse|cell|obs|observation"
    rf"|row){_ID_SUFFIX}|(?:.* )?id|ids|identifier|names?|labels?|index|barcodes?|unnamed 0|"
    rf"|{_FEATURE_HEADING}"
)
_ANNOTATION_HEADING = (
    r"entrez(?: ?gene)?(?: ?id)?|(?:ncbi )?tax(?:on|onomy)? ?id|taxonomy(?: lvl)?|description"
    r"|(?:consensus )?lineage|gene ?(?:id|name|symbol|type|biotype)|row (?:m z|retention time)"
    r"|remarks?|notes|comments?"
)
_CHROMOSOME_HEADING = "chr|chrom|chromosome|seqnames"
# These may be measurements of samples, so they are annotations only if the rows are features.
_FEATURE_ANNOTATION_HEADING = (
    rf"{_FEATURE_HEADING}|id|name|symbol|units?|type|biotype"
    r"|(?:ensembl|refseq|uniprot|ncbi)(?: .*)?"
    rf"|{_CHROMOSOME_HEADING}|strand|position|cytoband|locus id"
    r"|(?:gene |transcript |effective |eff )?(?:length|width)|gc(?: content)?|transcript id s"
    r"|domain|kingdom|phylum|class|order|family|genus|species|rank|level|confidence|sequence"
    r"|m ?z(?:med|min|max)?|rt(?:med|min|max)?|(?:retention )?time(?: min| s)?|npeaks|ms level"
    r"|mass|formula|adduct|isotopes|pcgroup|charge|hmdb|kegg|pubchem|inchikey|smiles"
    r"|protein names|first protein description|n (?:proteotypic )?sequences"
    r"|numberpsm|maxpepprob|referenceintensity"
    r"|nm|cm 1|ppm|frequency(?: hz)?|basemean|log2foldchange|logfc|p ?value|padj|fdr"
)

_UNASSIGNED_READ_COUNTER = (
    r"(?:X?__)?(?:no_feature|too_low_aQual|not_aligned|alignment_not_unique)|X?__ambiguous"  # HTSeq
    r"|_(?:ambiguous|ambiguous_readpair_position|empty|lowaqual|notaligned)"  # DEXSeq
    r"|N_(?:unmapped|multimapping|noFeature|ambiguous)"  # STAR
)
# The columns in which MaxQuant flags with + the rows that are not proteins of the sample.
DECOY_HEADINGS = ("Reverse", "Potential contaminant", "Contaminant", "Only identified by site")
HUMANN_HEADINGS = ("# Pathway", "# Gene Family")

_MAX_EDGE_COLUMNS = 60  # The number of columns at each end that are searched for annotations.


def normalize_heading(heading: str) -> str:
    """Return `heading` in lower case, with single spaces for punctuation and before a final ID."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", heading)).strip().lower()


def _build_predicate(regex: str) -> Callable[[str], bool]:
    compiled = re.compile(regex)
    return lambda heading: compiled.fullmatch(normalize_heading(heading)) is not None


is_name_heading = _build_predicate(_NAME_HEADING)  # Such as `sample`, `#OTU ID` or "".
is_sample_heading = _build_predicate(_SAMPLE_HEADING)
_is_feature_heading = _build_predicate(_FEATURE_HEADING)
_is_annotation = _build_predicate(_ANNOTATION_HEADING)
_is_feature_annotation = _build_predicate(f"{_ANNOTATION_HEADING}|{_FEATURE_ANNOTATION_HEADING}")
_is_chromosome = _build_predicate(_CHROMOSOME_HEADING)
_is_coordinate = _build_predicate("start|end|stop")  # Without a chromosome, perhaps time points.
_is_class_label = _build_predicate("labels?|class|group")  # MetaboAnalyst's second row or column.


def is_unassigned_read_counter(name: str, other_names: Container[str] = ()) -> bool:
    """Return whether `name`, among `other_names`, counts the reads assigned to no feature."""
    if name == "ambiguous":  # Early versions of HTSeq wrote their counters without a prefix.
        return "no_feature" in other_names
    return re.fullmatch(_UNASSIGNED_READ_COUNTER, name) is not None


class ColumnRoles(NamedTuple):
    """The indices of a table's columns, by role."""

    name_column: int  # Holds the row names if `has_row_names`, and otherwise data.
    name_heading: str
    has_row_names: bool | None  # None if the cells of `name_column` must decide.
    data_columns: list[int]
    data_names: list[str] | None  # None if the table has no header.
    annotation_columns: list[int]
    rows_are_features: bool
    notes: list[str]
    source_headings: dict[str, str]  # The headings that `--columns` has shortened, by data name.


def assign_column_roles(
    header: list[str] | None,
    column_count: int,
    choices: Choices,
    get_cells: Callable[[int], list[str]],
) -> ColumnRoles:
    """Classify the columns. `get_cells` returns the first cells of the column at an index."""
    if header is None:
        return ColumnRoles(
            name_column=0,
            name_heading="",
            has_row_names=choices.sample_names,
            data_columns=list(range(1, column_count)),
            data_names=None,
            annotation_columns=[],
            rows_are_features=choices.transpose,
            notes=[],
            source_headings={},
        )
    protected = choices.match_names(choices.as_data, header)
    excluded = choices.match_names(choices.annotations, header).keys() - protected
    is_mothur = header[:3] == ["label", "Group", "numOtus"]
    if is_mothur:
        excluded |= {0, 2}
    if len(excluded) == column_count:
        raise TableError("--annotations excludes every column, so no data remain.")

    name_column = next(j for j in range(column_count) if j not in excluded)
    sample_columns = [
        j
        for j in _find_sample_headings(header)
        if j > name_column and j not in excluded and j not in protected
    ]
    if (
        sample_columns
        and choices.sample_names is None
        and all(map(is_text, get_cells(sample_columns[0])))
    ):
        is_integer = all(map(str.isdigit, get_cells(name_column)))
        if is_integer and not header[name_column]:  # R's or pandas' row numbers.
            excluded.add(name_column)
            name_column = sample_columns[0]
        elif _is_non_integer_numeric(get_cells(name_column)):
            name_column = sample_columns[0]
    rows_are_features = choices.transpose or _is_feature_heading(header[name_column])
    is_annotation = _is_feature_annotation if rows_are_features else _is_annotation

    selected, notes = _select_data_columns(header, choices)
    has_row_names = choices.sample_names
    # The columns may have been reordered, as Perseus does, so that the feature IDs are not first.
    if (
        has_row_names is None
        and rows_are_features
        and name_column not in protected
        and not is_annotation(header[name_column])
    ):
        is_measurement = _is_non_integer_numeric(get_cells(name_column))
        if name_column in selected or header[name_column] in DECOY_HEADINGS or is_measurement:
            unassigned = (j for j in range(column_count) if j not in selected and j not in excluded)
            feature_columns = (j for j in unassigned if _is_feature_heading(header[j]))
            name_column = next(feature_columns, name_column)
    if has_row_names is False and selected and name_column not in protected:
        name_column = min(selected)
    if has_row_names is None and (
        name_column in protected
        or (name_column in selected and not is_text(get_cells(name_column)[0]))
    ):
        has_row_names = False
    if has_row_names is None and (is_mothur or selected or is_annotation(header[name_column])):
        has_row_names = True

    candidates = [j for j in range(column_count) if j != name_column and j not in excluded]
    if selected:
        data_columns = [j for j in candidates if j in selected or j in protected]
    else:
        searched = {*candidates[:_MAX_EDGE_COLUMNS], *candidates[-_MAX_EDGE_COLUMNS:]}
        searched -= protected.keys()
        detected = {
            j
            for j in searched
            if is_annotation(header[j]) or is_unassigned_read_counter(header[j], header)
        }
        non_data = {name_column, *excluded, *detected}
        if rows_are_features and any(_is_chromosome(header[j]) for j in non_data):
            detected |= {j for j in searched if _is_coordinate(header[j])}
        next_column = name_column + 1
        if next_column in searched and _is_class_label(header[next_column]) and len(candidates) > 1:
            detected.add(next_column)
        if detected:
            detected_names = format_names([header[j] for j in sorted(detected)])
            notes.append(f"took {detected_names} as annotations; --as-data makes a column data")
        data_columns = [j for j in candidates if j not in detected]
    if has_row_names is None:
        if misplaced := set(sample_columns).intersection(data_columns):
            raise TableError(
                f"column {quote_cell(header[min(misplaced)])} seems to hold sample names. If so, "
                "make it the first column, or name the columns before it with --annotations. If "
                "not, name it with --annotations or --as-data."
            )
        has_row_names = is_name_heading(header[name_column]) or None
    return ColumnRoles(
        name_column=name_column,
        name_heading=selected.get(name_column) or header[name_column],
        has_row_names=has_row_names,
        data_columns=data_columns,
        data_names=[selected.get(j) or header[j] for j in data_columns],
        annotation_columns=sorted(set(range(column_count)).difference(data_columns, [name_column])),
        rows_are_features=rows_are_features,
        notes=notes,
        source_headings={name: header[j] for j, name in selected.items()},
    )


def find_annotation_rows(
    row_names: Sequence[str], choices: Choices, *, is_first_batch: bool
) -> list[int]:
    """Return the indices of the rows that annotate the columns.

    `is_first_batch` says that `row_names` start at the table's first row.
    """
    indices = set(choices.match_names(choices.annotations, row_names))
    if is_first_batch and choices.transpose and row_names and _is_class_label(row_names[0]):
        indices.add(0)
    return sorted(indices - choices.match_names(choices.as_data, row_names).keys())


def _find_sample_headings(header: list[str]) -> list[int]:
    candidates = search_names(header, "(?i)^(sample|subject|patient|id)")
    return [index for index, heading in candidates.items() if is_sample_heading(heading)]


def _is_non_integer_numeric(cells: list[str]) -> bool:
    """Return whether `cells` contain no text, and at least one is not an unsigned integer."""
    return not (any(map(is_text, cells)) or all(map(str.isdigit, cells)))


class _ToolFormat(NamedTuple):
    """The output of a program that writes several columns for each sample."""

    name: str
    headings: set[str]  # A table with all of these is in this format.
    patterns: tuple[str, ...] = ()  # Of the data columns, by preference. Empty if single-sample.


_MAXQUANT_PATTERNS = ("Reporter intensity corrected *", "LFQ intensity *", "Intensity *")
_TOOL_FORMATS = (
    _ToolFormat("MaxQuant", {"Majority protein IDs"}, _MAXQUANT_PATTERNS),
    _ToolFormat("MaxQuant", {"Leading razor protein"}, _MAXQUANT_PATTERNS),
    _ToolFormat("FragPipe", {"Protein ID", "Entry Name"}, ("* MaxLFQ Intensity",)),
    _ToolFormat("MZmine", {"row m/z"}, ("* Peak area", "* Peak height")),
    _ToolFormat("MZmine", {"id", "mz", "rt"}, ("datafile:*:area", "datafile:*:height")),
    _ToolFormat("Bracken", {"taxonomy_id", "taxonomy_lvl"}, ("*_num",)),
    _ToolFormat("tximport", {"countsFromAbundance"}, ("counts.*",)),
    _ToolFormat("Salmon", {"TPM", "NumReads"}),
    _ToolFormat("kallisto", {"est_counts", "tpm"}),
    _ToolFormat("RSEM", {"expected_count", "TPM"}),
    _ToolFormat("STAR", {"unstranded", "stranded_first"}),
    _ToolFormat("Bracken", {"added_reads", "new_est_reads"}),
    _ToolFormat("MetaPhlAn", {"clade_name", "relative_abundance"}),
)
# MaxQuant's and FragPipe's columns that the pattern of another measure also matches.
_NESTED_MEASURES = (
    "iBAQ peptides",
    "Reporter intensity corrected *",
    "Reporter intensity not corrected *",
    "Reporter intensity count *",
    "* MaxLFQ Intensity",
    "* MaxLFQ Unique Intensity",
    "* MaxLFQ Total Intensity",
    "* Unique Intensity",
    "* Total Intensity",
    "* Unique Spectral Count",
    "* Total Spectral Count",
    "Combined Spectral Count",
    "Combined Unique Spectral Count",
    "Combined Total Spectral Count",
)
_REPORTER_CHANNEL = re.compile(r"(Reporter intensity (?:[a-z ]+ )?\d+) .+")


def _select_data_columns(header: list[str], choices: Choices) -> tuple[dict[int, str], list[str]]:
    """Return the names of the data columns by index, and notes. Both are empty for a plain table.

    The columns are those of `choices.columns`, or else the default of the tool that wrote them.
    """
    if choices.match_names(choices.columns, header):
        return _match_columns(header, choices.columns)
    headings = set(header)
    for tool in (tool for tool in _TOOL_FORMATS if tool.headings <= headings):
        if not tool.patterns:
            raise TableError(
                f"the file is {tool.name}'s table of one sample, whose columns "
                f"({format_names(header[1:])}) are not samples. Merge the samples into one "
                "table with a column for each, or choose columns with --columns."
            )
        for pattern in tool.patterns:
            selected, notes = _match_columns(header, [pattern])
            if selected:
                if tool.name == "MaxQuant":
                    _check_maxquant_default(header, pattern)
                note = f"read {tool.name}'s columns {pattern!r}; --columns chooses others"
                return selected, [note, *notes]
    return {}, []


def _match_columns(header: list[str], patterns: Sequence[str]) -> tuple[dict[int, str], list[str]]:
    """Match `patterns`. A wildcard skips other measures, and totals over TMT experiments."""
    channel_totals = {match[1] for match in map(_REPORTER_CHANNEL.fullmatch, header) if match}
    selected: dict[int, str] = {}
    skipped: set[int] = set()
    for pattern in patterns:
        matches = Choices().match_names([pattern], header)
        if "*" in pattern:
            regex = compile_pattern(pattern)
            nested_patterns = [
                name for name in _NESTED_MEASURES if name != pattern and regex.fullmatch(name)
            ]
            excluded = {j for j in matches if header[j] in channel_totals}
            excluded.update(Choices().match_names(nested_patterns, header))
            matches = {j: name for j, name in matches.items() if j not in excluded}
            skipped |= excluded
        selected |= matches
    if not selected and skipped:
        raise TableError(
            f"{format_names(patterns)} matches only totals or other measures, such as "
            f"{header[min(skipped)]!r}. Name the samples' columns with --columns."
        )
    # Without their prefixes, `Intensity L a` and `Intensity H a` would have the same name.
    if len(set(selected.values())) < len({header[j] for j in selected}):
        selected = {j: header[j] for j in selected}
    if skipped_names := [header[j] for j in sorted(skipped - selected.keys())]:
        return selected, [f"left out totals and other measures: {format_names(skipped_names)}"]
    return selected, []


def _check_maxquant_default(header: list[str], pattern: str) -> None:
    """Raise if the columns that match `pattern` may be sums or mixtures of samples."""
    if "Raw file" in header:
        raise TableError(
            "the file is a MaxQuant table with rows for each raw file. Use proteinGroups.txt or "
            "peptides.txt, or name the samples' columns with --columns."
        )
    if pattern != "Intensity *":
        return
    if any(heading.startswith("Reporter intensity") for heading in header):
        example = "Reporter intensity *"
    elif {"Intensity L", "Intensity H"} <= set(header):
        labels = [label for label in "LMH" if f"Intensity {label}" in header]
        suffix = " *" if any(heading.startswith("Intensity L ") for heading in header) else ""
        example = ",".join(f"Intensity {label}{suffix}" for label in labels)
    else:
        return
    raise TableError(
        "the file is MaxQuant's table of a labelled experiment, in which the columns 'Intensity *' "
        f"include totals over channels. Name the samples' columns, as in --columns {example!r}."
    )
