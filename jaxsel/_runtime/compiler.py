"""XLA's compiler options for jaxsel's kernels."""

from typing import Any

import jax

from jaxsel._runtime.devices import is_on_cpu


def get_compiler_options(one_thread: bool, low_optimization: bool) -> dict[str, Any]:
    """Return XLA's options for a kernel.

    Args:
        one_thread: Whether one instance of the program runs on each core.
        low_optimization: Whether to minimize compile time instead of run time.
    """
    if not is_on_cpu():
        return {}
    options: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True, "xla_cpu_prefer_vector_width": 512}
    disabled_passes = []
    if one_thread:
        disabled_passes.append("cpu-parallel-task-assigner")
        # The default scheduler runs operations concurrently, on threads that busy-wait.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        # Level 3 unrolls short loops before it tries to vectorize them.
        options["xla_backend_optimization_level"] = 2
        # By default YNNPACK also runs reductions and the elementwise operations around products, more slowly than XLA.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if low_optimization:
        options["xla_backend_optimization_level"] = 0
        # Compile time grows with the number of fusions, and this pass splits each long sum into three. It also
        # reduces rounding error, so it stays enabled in float32.
        if jax.config.jax_enable_x64:
            disabled_passes.append("tree_reduction_rewriter")
    if disabled_passes:
        options["xla_disable_hlo_passes"] = ",".join(disabled_passes)
    return options
