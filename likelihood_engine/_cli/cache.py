"""JAX's persistent compilation cache, which only the command line turns on."""

import os

import jax
import platformdirs

_MOST_BYTES = 2**30


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless they have chosen another or it cannot be written to."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = platformdirs.user_cache_path("likelihood-engine")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
