"""Small integers that are packed into int32 words, low bits first."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_plugin_lowbit.stored_codes import Places, StoredCodes, bytes_under, places_of, taken
from vllm_plugin_lowbit.weight import ceil_div

WORD_BITS = 32
WORDS_PER_PASS = 1 << 16  # Keeps the int32 temporaries in the cache.


def unpack_fields(
    words: Tensor, bits: int, dim: int, count: int, order: Sequence[int] | None = None
) -> Tensor:
    """The first `count` fields, as uint8, of a matrix of words packed along `dim`, low bits first.

    Fields of 3, 5, 6 or 7 bits run on from one word into the next. `order` gives the place of
    each field in a run of that many.
    """
    period_words = bits if WORD_BITS % bits else 1
    period_fields = period_words * WORD_BITS // bits
    if spare := -words.shape[dim] % period_words:
        words = torch.nn.functional.pad(words, (0, spare) if dim else (0, 0, 0, spare))
    periods = words.unflatten(dim, (-1, period_words))
    run = order or range(period_fields)
    places = [start + place for start in range(0, period_fields, len(run)) for place in run]
    shape = list(periods.shape)
    shape[dim + 1] = period_fields
    fields = torch.empty(shape, dtype=torch.uint8)
    per_pass = ceil_div(WORDS_PER_PASS, periods[0].numel())
    for source, target in zip(periods.split(per_pass), fields.split(per_pass), strict=True):
        for index, place in enumerate(places):
            word, shift = divmod(index * bits, WORD_BITS)
            field = source.select(dim + 1, word) >> shift
            if (low_bits := WORD_BITS - shift) < bits:
                field = field & (1 << low_bits) - 1 | source.select(dim + 1, word + 1) << low_bits
            target.select(dim + 1, place).copy_(field)
        target &= (1 << bits) - 1
    return fields.flatten(dim, dim + 1).narrow(dim, 0, count)


@dataclass(frozen=True, eq=False)
class WordCodes(StoredCodes):
    words: Tensor
    bits: int
    packed_dim: int  # Of `words`.
    is_transposed: bool  # Whether the rows of `words` are the weight's columns.
    order: Sequence[int] | None = None

    def places(self) -> Places:
        if WORD_BITS % self.bits:  # Some fields then lie across two bytes.
            return places_of(self.unpack())
        indices = [self.columns, self.rows] if self.is_transposed else [self.rows, self.columns]
        fields, per_word = indices[self.packed_dim], WORD_BITS // self.bits
        inside = torch.tensor(self.order or range(per_word)).argsort()[fields % per_word]
        indices[self.packed_dim] = fields // per_word
        places = [
            i * (WORD_BITS * step) for i, step in zip(indices, self.words.stride(), strict=True)
        ]
        places[self.packed_dim] += inside * self.bits + WORD_BITS * self.words.storage_offset()
        rows, columns = reversed(places) if self.is_transposed else places
        return Places(bytes_under(self.words), rows, columns[None], (self.bits,))

    def unpack(self) -> Tensor:
        wanted = (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)
        dim, fields = self.packed_dim, wanted[self.packed_dim]
        words = taken(self.words, 1 - dim, wanted[1 - dim])
        start, stop = (int(end) for end in fields.aminmax())
        start -= start % WORD_BITS  # So many fields fill whole words, whatever their width.
        if stop - start > 2 * len(fields) + WORD_BITS and not (self.order or WORD_BITS % self.bits):
            places = (fields * self.bits).unsqueeze(1 - dim)
            words = words.index_select(dim, places.flatten() // WORD_BITS)
            codes = words.bitwise_right_shift_((places % WORD_BITS).int()).byte()
            codes &= (1 << self.bits) - 1
        else:
            first, last = (
                start * self.bits // WORD_BITS,
                ceil_div((stop + 1) * self.bits, WORD_BITS),
            )
            words = words.narrow(dim, first, last - first)
            codes = unpack_fields(words, self.bits, dim, stop + 1 - start, self.order)
            codes = taken(codes, dim, fields - start)
        return codes.T if self.is_transposed else codes
