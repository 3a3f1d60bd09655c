"""Randomness from integer hashing, which no NumPy release can change."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]  # int64; NumPy's stubs infer the wrong type for np.diff of it
Keys = NDArray[np.uint64]

_ODD = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
# More values would leave the CPU's cache between rounds. Fewer would mean more calls, after each of which a thread
# waits for the interpreter lock.
_AT_ONCE = 1 << 18


def key_of(*parts: int | str | None) -> int:
    """A 64-bit key for the parts taken together, so that (1, 2) and (2, 1) are unrelated."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def scramble(values: Ints, key: int) -> Keys:
    """One key per value. This is SplitMix64's finaliser, a bijection: distinct values never tie."""
    x = values.astype(np.uint64) * _ODD + np.uint64(key)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def shuffled(size: int, key: int) -> Ints:
    """A whole permutation of `range(size)`."""
    return np.argsort(scramble(np.arange(size), key))


def bit_lengths(values: Ints) -> Ints:
    """`int.bit_length` of each value (below 2**53)."""
    return np.frexp(values.astype(np.float64))[1].astype(np.int64)


def permute(values: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Where a keyed permutation of `range(size)` sends each value, without building the permutation.

    A Feistel network permutes the next power of two; a result out of range goes through it again.
    """
    bits = np.maximum(bit_lengths(sizes - 1), 2).astype(np.uint64)
    limits = sizes.astype(np.uint64)
    result = _feistel(values.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(result >= limits)
    while len(outside):
        again = _feistel(result[outside], bits[outside], keys[outside])
        result[outside] = again
        outside = outside[again >= limits[outside]]
    return result.astype(np.int64)


def _feistel(x: Keys, bits: Keys, keys: Keys) -> Keys:
    if len(x) > _AT_ONCE:
        pieces = (slice(start, start + _AT_ONCE) for start in range(0, len(x), _AT_ONCE))
        return np.concatenate([_feistel(x[some], bits[some], keys[some]) for some in pieces])
    one = np.uint64(1)
    low_bits = bits >> one
    masks = [(one << low_bits) - one, (one << (bits - low_bits)) - one]
    halves = [x & masks[0], x >> low_bits]
    keys, noise, shifted = keys.copy(), np.empty_like(x), np.empty_like(x)
    for turn in range(_ROUNDS):
        keys *= _ODD
        keys += one
        np.add(halves[1 - turn % 2], keys, out=noise)
        noise *= _ODD
        noise ^= np.right_shift(noise, np.uint64(29), out=shifted)
        noise *= _ODD
        noise >>= np.uint64(32)
        # Adding, unlike xor, also reaches the odd permutations.
        halves[turn % 2] += noise
        halves[turn % 2] &= masks[turn % 2]
    return (halves[1] << low_bits) | halves[0]
