//! Cells to a column of string views.

use arrow_array::StringViewArray;
use arrow_array::builder::make_view;
use arrow_buffer::Buffer;

use crate::Cells;
use crate::column::InvalidRows;

/// The longest text that Arrow keeps inside its view.
const MAX_INLINE_BYTES: usize = 12;

/// For each inline length, the bits of a view that hold the text.
const TEXT_BITS: [u128; MAX_INLINE_BYTES + 1] = {
    let mut masks = [0; MAX_INLINE_BYTES + 1];
    let mut length = 1;
    while length <= MAX_INLINE_BYTES {
        masks[length] = ((1 << (8 * length)) - 1) << 32;
        length += 1;
    }
    masks
};

/// The `cells` as text, where `null` is the table's own spelling of NULL. Text that is not UTF-8 is a misfit.
#[allow(unsafe_code)]
pub(crate) fn convert(cells: &Cells, null: Option<&[u8]>, invalid: &mut InvalidRows) -> StringViewArray {
    let mut long_text = Vec::new();
    let escape = cells.quoting.and_then(|quoting| quoting.escape);
    let view = |(row, &span): (usize, &crate::Span)| {
        let inner = cells.inside_quotes(span).unwrap_or(span);
        let text = inner.of(cells.block);
        let valid = cells.utf8 || text.is_ascii();
        let is_escaped = escape.is_some_and(|escape| inner != span && memchr::memchr(escape, text).is_some());
        if null.is_some()
            || is_escaped
            || !valid
            || text.is_empty()
            || text[0] == b'\\'
            || text[0].min(text[text.len() - 1]) <= b' '
        {
            return slow_path(cells, null, invalid, row, &mut long_text);
        }
        // One wide load and a mask, where a copy of varying length would mispredict.
        match (TEXT_BITS.get(text.len()), cells.block[inner.start as usize..].first_chunk()) {
            (Some(bits), Some(wide)) => (u128::from_le_bytes(*wide) << 32) & bits | text.len() as u128,
            _ => store(text, &mut long_text),
        }
    };
    let views: Vec<u128> = cells.spans.iter().enumerate().map(view).collect();
    let nulls = invalid.null_buffer(views.len());
    let buffers = if long_text.is_empty() { vec![] } else { vec![Buffer::from_vec(long_text)] };
    // SAFETY: each view is zero, or was built above from its text's length and bytes, with zero
    // padding or an offset into the one buffer. Each text is UTF-8: it was checked alone, or cut
    // at ASCII bytes from a checked block. Checking again would double the cost of the column.
    unsafe { StringViewArray::new_unchecked(views.into(), buffers, nulls) }
}

/// The view of a cell that may be NULL, padded, escaped or not UTF-8.
#[inline(never)]
fn slow_path(
    cells: &Cells,
    null: Option<&[u8]>,
    invalid: &mut InvalidRows,
    row: usize,
    long_text: &mut Vec<u8>,
) -> u128 {
    let span = if cells.is_padded { cells.spans[row].trimmed(cells.block) } else { cells.spans[row] };
    if cells.is_null_text(span, null) {
        invalid.nulls.push(row);
        return 0;
    }
    let text = cells.content(span);
    if simdutf8::basic::from_utf8(&text).is_err() {
        invalid.add_misfit(row);
        return 0;
    }
    store(&text, long_text)
}

/// The view of `text`, which is added to `long_text` unless the view holds it.
#[inline]
fn store(text: &[u8], long_text: &mut Vec<u8>) -> u128 {
    let view = make_view(text, 0, long_text.len() as u32);
    if text.len() > MAX_INLINE_BYTES {
        long_text.extend_from_slice(text);
    }
    view
}
