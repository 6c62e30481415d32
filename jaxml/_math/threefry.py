"""The bits of JAX's default random keys, on NumPy, so that drawing them compiles nothing."""

import jax
import numpy as np

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# So many pairs of counters stay in the cache through all the rounds.
_BLOCK = 2**15


def bits(key: np.ndarray, salt: int, size: int) -> np.ndarray:
    """`jax.random.bits(jax.random.fold_in(key, salt), (size,), "uint32")`, from the key's data."""
    return words(_hashed(key, np.array([[0], [salt]], np.uint32))[:, 0], size)


def split(key: np.ndarray) -> np.ndarray:
    """The data of `jax.random.split(key)`."""
    if jax.threefry_partitionable.value:
        return _hashed(key, np.array([[0, 0], [0, 1]], np.uint32)).T
    return words(key, 4).reshape(2, 2)


def words(key: np.ndarray, size: int) -> np.ndarray:
    """`jax.random.bits(key, (size,), "uint32")`."""
    counts = np.arange(size, dtype=np.uint32)
    if jax.threefry_partitionable.value:
        return np.bitwise_xor(*_hashed(key, np.stack([np.zeros_like(counts), counts])))
    return _hashed(key, np.pad(counts, (0, size % 2)).reshape(2, -1)).ravel()[:size]


def _hashed(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Threefry-2x32 with 20 rounds, of each column of `counters`."""
    schedule = np.append(key, key[0] ^ key[1] ^ _PARITY)
    pairs = counters + key[:, None]
    for start in range(0, pairs.shape[1], _BLOCK):
        left, right = pairs[:, start : start + _BLOCK]
        for step in range(1, 6):
            for rotation in _ROTATIONS[(step - 1) % 2]:
                left += right
                right[:] = (right << rotation | right >> (32 - rotation)) ^ left
            left += schedule[step % 3]
            right += schedule[(step + 1) % 3]
            right += step
    return pairs
