//! Compressed and binary inputs, which must never be read as text.

use crate::formats::registry;

/// Why an input cannot be read.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    /// What the input is, in the words of a bad row's reason.
    pub cause: &'static str,
    pub help: &'static str,
}

const fn refuse(cause: &'static str, help: &'static str) -> Refusal {
    Refusal { cause, help }
}

const UNPACK: &str = "unpack it; weir reads files that end in .gz, .zst, .bz2, .xz and .deflate";
const CONVERT: &str = "weir reads CSV, JSON Lines, plain lines and Parquet";

const SNAPPY: Refusal = refuse("it is compressed with Snappy", UNPACK);
const LZ4: Refusal = refuse("it is compressed with LZ4", UNPACK);
const LZO: Refusal = refuse("it is compressed with LZO", UNPACK);
const TAR: Refusal = refuse("it is a tar archive", UNPACK);
const UTF_16: Refusal = refuse("it is not UTF-8", "name its encoding, such as with `encoding = 'utf-16le'`");
const UNKNOWN: Refusal = refuse("it is compressed or binary, and not text", CONVERT);

/// The bytes that a format starts with. Each has one that no text has there, or is too long to be chance.
const SIGNATURES: &[(&[u8], Refusal)] = &[
    (b"\x1f\x8b", refuse("it is compressed with gzip", "unpack it, or give the file's name the ending .gz")),
    (b"\x28\xb5\x2f\xfd", refuse("it is compressed with zstd", "unpack it, or give the file's name the ending .zst")),
    (b"\xfd7zXZ\0", refuse("it is compressed with xz", "unpack it, or give the file's name the ending .xz")),
    (b"\x78\x9c", refuse("it is compressed with deflate", "unpack it, or give the file's name the ending .deflate")),
    (b"\x04\x22\x4d\x18", LZ4),
    (b"\xff\x06\0\0sNaPpY", SNAPPY),
    (b"\x82SNAPPY\0", SNAPPY),
    (b"\x89LZO\0", LZO),
    (b"\x5d\0\0", refuse("it is compressed with LZMA", UNPACK)),
    (b"\x1f\x9d", refuse("it is compressed with `compress`", UNPACK)),
    (b"7z\xbc\xaf\x27\x1c", refuse("it is compressed with 7-Zip", UNPACK)),
    (b"Rar!\x1a\x07", refuse("it is compressed with RAR", UNPACK)),
    (b"PK\x03\x04", refuse("it is a workbook or a compressed zip archive", "save or unpack it as CSV")),
    (b"\xd0\xcf\x11\xe0", refuse("it is a workbook", "save it as CSV")),
    (b"Obj\x01\x02\x16avro", refuse("it is Avro", CONVERT)),
    (b"Obj\x01\x04\x14avro", refuse("it is Avro", CONVERT)),
    (b"Obj\x01\x04\x16avro", refuse("it is Avro", CONVERT)),
    (b"SEQ\x06", refuse("it is a Hadoop sequence file", CONVERT)),
    (b"ARROW1\0", refuse("it is an Arrow file", CONVERT)),
    (b"SQLite format 3\0", refuse("it is a SQLite database", "start its location with sqlite://")),
    (b"%PDF-1.", refuse("it is a PDF document", CONVERT)),
];

const BZIP2: Refusal = refuse("it is compressed with bzip2", "unpack it, or give the file's name the ending .bz2");

/// Hadoop's codecs and Brotli have no signature, and leave much of the text as it was.
const ENDINGS: &[(&str, Refusal)] = &[
    (".snappy", SNAPPY),
    (".sz", SNAPPY),
    (".lz4", LZ4),
    (".lzo", LZO),
    (".lzo_deflate", LZO),
    (".br", refuse("it is compressed with Brotli", UNPACK)),
    (".orc", refuse("it is ORC", CONVERT)),
];

/// How much of an input's start shows whether it is binary.
const SAMPLE_BYTES: usize = 1024;

/// The signatures of weir's own binary formats, and then the others.
fn signatures() -> impl Iterator<Item = (&'static [u8], Refusal)> {
    registry::binary_formats().map(|format| format.signature()).chain(SIGNATURES.iter().copied())
}

/// Why the input `name`, which has this `start`, is no text. `None` if it may be.
pub fn refusal(name: &str, start: &[u8]) -> Option<Refusal> {
    let start = &start[..start.len().min(SAMPLE_BYTES)];
    if let Some((_, refusal)) = signatures().find(|(signature, _)| start.starts_with(signature)) {
        return Some(refusal);
    }
    let name = name.to_ascii_lowercase();
    if let Some((_, refusal)) = ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)) {
        return Some(*refusal);
    }
    if start.starts_with(b"BZh") && start.get(4..10) == Some(b"1AY&SY") {
        Some(BZIP2)
    } else if start.get(257..262) == Some(b"ustar") && start.contains(&0) {
        Some(TAR)
    } else if is_utf_16(start) {
        Some(UTF_16)
    } else if is_noise(start) {
        Some(UNKNOWN)
    } else {
        None
    }
}

/// The help that goes with `cause`, if that is the cause of a [`refusal`].
pub fn help(cause: &str) -> Option<&'static str> {
    let by_signature = signatures().map(|(_, refusal)| refusal);
    let by_ending = ENDINGS.iter().map(|(_, refusal)| *refusal);
    let mut all = by_signature.chain(by_ending).chain([BZIP2, TAR, UTF_16, UNKNOWN]);
    all.find(|refusal| refusal.cause == cause).map(|refusal| refusal.help)
}

/// Whether every other byte is zero, as in UTF-16 that has no byte-order mark.
fn is_utf_16(start: &[u8]) -> bool {
    let Some(first) = start.first_chunk::<8>() else { return false };
    let alternates = |zero: usize| first.iter().enumerate().all(|(at, &byte)| (byte == 0) == (at % 2 == zero));
    alternates(0) || alternates(1)
}

/// Whether `start` looks like random bytes. Over an eighth of it must be invalid UTF-8, in its second half too, which
/// rules out one damaged line. Over 2% must be control bytes, which rules out text in another encoding.
fn is_noise(start: &[u8]) -> bool {
    let is_dense = |bytes: &[u8]| {
        let invalid: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
        8 * invalid > bytes.len()
    };
    let controls = start.iter().filter(|byte| matches!(byte, 0 | 0x0e..=0x1a | 0x1c..=0x1e)).count();
    start.len() >= 32 && is_dense(start) && is_dense(&start[start.len() / 2..]) && 50 * controls > start.len()
}
