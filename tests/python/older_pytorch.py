"""What does not hold on every supported PyTorch. docs/limits.md tells users the same."""

from spotweld._torch.api.compatibility import IS_OLDER

# Rows of the operator table that eager lacked, or for which it has changed its results.
ROWS = ("lanczos", "angle", "sinh", "cosh", "airy_ai", "bessel_j", "bessel_y", "_int_mm") * IS_OLDER

# Distributed checks that need a newer Gloo, autograd or Dynamo.
CHECKS = (
    "in_place_calls",
    "a_peer_runs_in_eager_always_or_now_and_then",
    "functional_collectives_and_their_gradients",
    "what_dynamo_traces_and_where_it_breaks",
) * IS_OLDER

# Parts of tests' names, by the reason why they may fail.
TESTS = {
    "it has no switch": "clamped_switch test_a_seed_gives_one_program test_they_agree_with_pytorch",
    "it lets no region write": """
        loop_writes branch_writes scan_writes map_writes writes_in_nested
        [writes_in_bodies] [shared_memory] test_a_write_in_a_nested_region test_a_cache_is_updated_in_place
        test_a_written_operand_may_have_no_alias test_a_region_with_an_unknown_operator test_a_pages_samples_run[control
    """,
    "it cannot trace an index that comes from data": """
        [unused_row] test_a_view_chosen_by_data test_indexing_with_a_scalar_tensor test_an_item_is_a_size_or_an_index
        positions_from_the_counter test_what_eager_refuses_raises_and_the_program_runs_again
    """,
    "it traces no operator that takes a generator": "-generator_of_its_own]",
    "it has pointwise associative_scan only on GPUs": "associative_scan",
    "it traces these otherwise, or not at all": """
        [empty_values] test_torch_compile[repeated_regions] test_a_graph_module_and_a_compiled_module
        test_convolution_pooling_and_resizing test_a_computed_size_of_1_broadcasts
        [computed_sizes_of_0_and_1] [symbols_from_sizes]
    """,
    "it takes some overlapping arguments for disjoint, so they run in eager": "[overlap_of_shared_arguments]",
    "its Dynamo skips the whole function": "test_explain_reports_a_layer_that_dynamo_has_skipped",
    "its operators differ": "[resizes] [bags_and_segments] [distances_and_margins] test_every_row_runs",
}


def reason_to_fail(test):
    reasons = (reason for reason, parts in TESTS.items() if any(part in test for part in parts.split()))
    return next(reasons, None) if IS_OLDER else None
