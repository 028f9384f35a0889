from concurrent.futures import ThreadPoolExecutor

import torch

from millrace.models.fusion import fused


def test_many_variants_are_compiled_in_a_thread_other_than_the_first():
    def repeat(tensor, word):
        return tensor.repeat(len(word))

    run, graphs = fused(repeat), []
    with (
        torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph),
        ThreadPoolExecutor(1) as thread,
    ):
        for size in range(1, 13):
            assert len(thread.submit(run, torch.ones(2), "a" * size).result()) == 2 * size
    assert len(graphs) == 12
