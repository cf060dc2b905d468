import pytest

import covey
from covey.topologies.edges import read_edges


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("0 1 {'weight': 2}\n1 2 {}\n", 1),
        ("source,target,remark\n0,1,checked\n", 2),
        ("0,1\n#N/A,2\n", 2),
        ("#REF!,1\n1,2\n", 1),
    ],
)
def test_a_flawed_edge_passes_for_no_heading_or_comment(text, line, tmp_path):
    (tmp_path / "edges.txt").write_text(text)
    with pytest.raises(covey.ConfigError, match=f"line {line} should be two node numbers"):
        read_edges(tmp_path / "edges.txt", 3)
