"""Keep compiled programs between runs of the command, in JAX's own cache. The library never does this."""

import os
import warnings
from pathlib import Path

import platformdirs

MAX_BYTES = 256 << 20


def keep_compiled_code() -> None:
    """Use NPALP_CACHE_DIR, or the user's cache folder. An empty or unwritable one turns the cache off."""
    import jax

    folder = os.environ.get("NPALP_CACHE_DIR", platformdirs.user_cache_dir("npalp"))
    if not folder or jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        # It holds machine code, so nobody else may write to it.
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        # An entry that cannot be read or written only costs a compilation.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
