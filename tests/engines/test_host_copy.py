import sys

import pytest

from millrace.engines.host_copy import HostCopy, Slot


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the memory")
def test_the_path_of_a_copy_opens_the_same_memory():
    first = HostCopy([Slot("a", "bfloat16", [3]), Slot("b", "float32", [2])])
    second = HostCopy(first.layout, first.path)
    first.tensors["b"].fill_(7)
    assert second.tensors["b"].tolist() == [7, 7]
