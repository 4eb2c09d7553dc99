"""JAX arrays on several devices: CPUs, CPUs that are read as accelerators, and real GPUs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax_scenarios as scenarios
import pytest
from jax_releases import RELEASE

pytestmark = pytest.mark.slow
EVERYWHERE = [
    scenarios.a_mesh_that_is_set_changes_nothing,
    scenarios.a_template_traced_under_a_mesh_gives_its_layout,
    scenarios.every_bit_survives_the_caller_s_settings,
    scenarios.an_array_is_saved_while_a_function_is_traced,
    scenarios.the_kind_of_memory_comes_back,
]
if RELEASE >= (0, 7, 2):  # the older ones cannot make these inputs
    EVERYWHERE += [
        scenarios.a_traced_template_takes_the_mesh_that_is_set_and_not_the_saved_one,
        scenarios.terms_of_a_sum_are_refused,
    ]
ACCELERATORS = ["pretend", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def process(request):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, scenarios.start, (request.param,)) as pool:
        yield pool


@pytest.mark.parametrize("scenario", EVERYWHERE)
@pytest.mark.parametrize("process", ["cpu", *ACCELERATORS], indirect=True)
def test_on_any_device(process, scenario, tmp_path):
    process.submit(scenario, tmp_path).result()


@pytest.mark.parametrize("process", ACCELERATORS, indirect=True)
def test_an_accelerator_compiles_once_for_blocks_of_one_shape(process, tmp_path):
    process.submit(scenarios.blocks_of_one_shape_are_compiled_once, tmp_path).result()
