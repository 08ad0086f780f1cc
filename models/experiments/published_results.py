"""The papers' tables. Values are top-1 accuracy in percent, by (dataset, split)."""

from dataclasses import dataclass

_BENCHMARKS = (
    ("ntu60", "xsub"),
    ("ntu60", "xview"),
    ("ntu120", "xsub"),
    ("ntu120", "xset"),
    ("kinetics400", "official"),
)


@dataclass(frozen=True)
class ResultRow:
    backbone: str
    streams: tuple[str, ...]
    published: dict[tuple[str, str], float]


@dataclass(frozen=True)
class ResultTable:
    title: str
    recipe: str
    rows: tuple[ResultRow, ...]
    all_splits: bool = False  # False: only the dataset's first split


def _build_row(backbone: str, streams: str, *accuracies: float | None) -> ResultRow:
    published = {key: top1 for key, top1 in zip(_BENCHMARKS, accuracies, strict=False) if top1}
    return ResultRow(backbone, tuple(streams.split()), published)


_TABLE_3 = (  # streams, 2s-AGCN, ST-GCN; S is the backbone's S-branch
    ("jap", 83.8, 81.1),
    ("jdp", 85.9, 82.9),
    ("jfp", 88.1, 86.6),
    ("S", 88.5, 81.5),
    ("S jap", 92.0, 87.7),
    ("S jdp", 92.1, 88.2),
    ("S jfp", 93.8, 90.4),
    ("S jfp jap", 93.9, 91.2),
    ("S jfp jdp", 94.1, 91.8),
)
TABLES = {
    "1": ResultTable(
        "JOLO-GCN, Table 1",
        "paper",
        (
            _build_row("stgcn", "joint", 81.5, 88.3, None, None, 30.7),
            _build_row("stgcn", "joint jfp", 90.4, 95.6, None, None, 33.7),
            _build_row("agcn", "joint bone", 88.5, 95.1, 83.7, 85.8, 36.1),
            _build_row("agcn", "joint bone jfp", 93.8, 98.1, 87.6, 89.7, 38.3),
        ),
        all_splits=True,
    ),
    "2": ResultTable(
        "JOLO-GCN, Table 2",
        "paper",
        (
            _build_row("stgcn", "joint", 81.5),
            _build_row("stgcn", "jfp", 86.6),
            _build_row("stgcn", "joint jfp", 90.4),
            _build_row("agcn", "joint", 86.6),
            _build_row("agcn", "bone", 86.2),
            _build_row("agcn", "joint bone", 88.5),
            _build_row("agcn", "jfp", 88.1),
            _build_row("agcn", "joint bone jfp", 93.8),
        ),
    ),
    "3": ResultTable(
        "JOLO-GCN, Table 3",
        "paper",
        (
            *(_build_row("stgcn", s.replace("S", "joint"), top1) for s, _, top1 in _TABLE_3),
            *(_build_row("agcn", s.replace("S", "joint bone"), top1) for s, top1, _ in _TABLE_3),
        ),
    ),
    "dual-stream": ResultTable(
        "Hu, Feng and Lee, Table 1",
        "dual-stream",
        (
            _build_row("stgcn", "joint", 81.54, 88.32, None, None, 30.74),
            _build_row("stgcn", "rgb"),
            _build_row("stgcn", "joint rgb", 87.82, 92.33, None, None, 35.72),
        ),
        all_splits=True,
    ),
}
# Table 4: backbone, S-branch count, P-branch count; then the published Tesla K80 values:
# millions of parameters, billions of multiply-adds, milliseconds and megabytes.
PUBLISHED_COSTS = {
    "ST-GCN": ("stgcn", 1, 0, (3.10, 16.3, 93, 341)),
    "2s-AGCN": ("agcn", 2, 0, (6.94, 37.3, 138, 704)),
    "JOLO-GCN (ST-GCN)": ("stgcn", 1, 1, (6.20, 20.2, 115, 694)),
    "JOLO-GCN (2s-AGCN)": ("agcn", 2, 1, (10.42, 41.8, 167, 1172)),
}
