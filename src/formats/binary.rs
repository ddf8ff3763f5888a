//! Compressed and binary inputs, which must never be read as text.

/// What an input is, in the words of a bad row's reason, and the way out.
type Refusal = (&'static str, &'static str);

const UNPACK: &str = "unpack it; weir reads files that end in .gz, .zst, .bz2, .xz and .deflate";
const CONVERT: &str = "weir reads CSV, JSON Lines, plain lines and Parquet";

const SNAPPY: Refusal = ("it is compressed with Snappy", UNPACK);
const LZ4: Refusal = ("it is compressed with LZ4", UNPACK);
const LZO: Refusal = ("it is compressed with LZO", UNPACK);
const TAR: Refusal = ("it is a tar archive", UNPACK);
const UTF_16: Refusal = ("it is not UTF-8", "name its encoding, such as with `encoding = 'utf-16le'`");
const UNKNOWN: Refusal = ("it is compressed or binary, and not text", CONVERT);

/// The bytes that a format starts with. Each has one that no text has there, or is too long to be chance.
const SIGNATURES: &[(&[u8], Refusal)] = &[
    (b"\x1f\x8b", ("it is compressed with gzip", "unpack it, or give the file's name the ending .gz")),
    (b"\x28\xb5\x2f\xfd", ("it is compressed with zstd", "unpack it, or give the file's name the ending .zst")),
    (b"\xfd7zXZ\0", ("it is compressed with xz", "unpack it, or give the file's name the ending .xz")),
    (b"\x78\x9c", ("it is compressed with deflate", "unpack it, or give the file's name the ending .deflate")),
    (b"\x04\x22\x4d\x18", LZ4),
    (b"\xff\x06\0\0sNaPpY", SNAPPY),
    (b"\x82SNAPPY\0", SNAPPY),
    (b"\x89LZO\0", LZO),
    (b"\x5d\0\0", ("it is compressed with LZMA", UNPACK)),
    (b"\x1f\x9d", ("it is compressed with `compress`", UNPACK)),
    (b"7z\xbc\xaf\x27\x1c", ("it is compressed with 7-Zip", UNPACK)),
    (b"Rar!\x1a\x07", ("it is compressed with RAR", UNPACK)),
    (b"PK\x03\x04", ("it is a workbook or a compressed zip archive", "save or unpack it as CSV")),
    (b"\xd0\xcf\x11\xe0", ("it is a workbook", "save it as CSV")),
    (b"PAR1\x15", ("it is Parquet", "set `format = 'parquet'`")),
    (b"Obj\x01\x02\x16avro", ("it is Avro", CONVERT)),
    (b"Obj\x01\x04\x14avro", ("it is Avro", CONVERT)),
    (b"Obj\x01\x04\x16avro", ("it is Avro", CONVERT)),
    (b"SEQ\x06", ("it is a Hadoop sequence file", CONVERT)),
    (b"ARROW1\0", ("it is an Arrow file", CONVERT)),
    (b"SQLite format 3\0", ("it is a SQLite database", "start its location with sqlite://")),
    (b"%PDF-1.", ("it is a PDF document", CONVERT)),
];

const BZIP2: Refusal = ("it is compressed with bzip2", "unpack it, or give the file's name the ending .bz2");

/// Hadoop's codecs and Brotli have no signature, and leave much of the text as it was.
const ENDINGS: &[(&str, Refusal)] = &[
    (".snappy", SNAPPY),
    (".sz", SNAPPY),
    (".lz4", LZ4),
    (".lzo", LZO),
    (".lzo_deflate", LZO),
    (".br", ("it is compressed with Brotli", UNPACK)),
    (".orc", ("it is ORC", CONVERT)),
];

/// How much of an input's start shows whether it is binary.
const SAMPLE_BYTES: usize = 1024;

/// Why the input `name`, which has this `start`, is no text. `None` if it may be.
pub fn cause(name: &str, start: &[u8]) -> Option<&'static str> {
    let start = &start[..start.len().min(SAMPLE_BYTES)];
    let name = name.to_ascii_lowercase();
    let by_signature = SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature)).map(|(_, it)| *it);
    let by_ending = ENDINGS.iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, it)| *it);
    let (cause, _) = match by_signature.or(by_ending) {
        Some(refusal) => refusal,
        None if start.starts_with(b"BZh") && start.get(4..10) == Some(b"1AY&SY") => BZIP2,
        None if start.get(257..262) == Some(b"ustar") && start.contains(&0) => TAR,
        None if is_utf_16(start) => UTF_16,
        None if is_noise(start) => UNKNOWN,
        None => return None,
    };
    Some(cause)
}

/// The way out, if `cause` is one that [`cause`] gives.
pub fn help(cause: &str) -> Option<&'static str> {
    let listed = SIGNATURES.iter().map(|(_, it)| *it).chain(ENDINGS.iter().map(|(_, it)| *it));
    listed.chain([BZIP2, TAR, UTF_16, UNKNOWN]).find(|(known, _)| *known == cause).map(|(_, help)| help)
}

/// Whether every other byte is zero, as in UTF-16 that has no byte-order mark.
fn is_utf_16(start: &[u8]) -> bool {
    let Some(first) = start.first_chunk::<8>() else { return false };
    let alternates = |zero: usize| first.iter().enumerate().all(|(at, &byte)| (byte == 0) == (at % 2 == zero));
    alternates(0) || alternates(1)
}

/// Whether `start` is full of bytes that are not UTF-8, has control bytes that text in no other encoding has, and does
/// not go on as text, as a file with one damaged line would.
fn is_noise(start: &[u8]) -> bool {
    let is_dense = |bytes: &[u8]| {
        let invalid: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
        8 * invalid > bytes.len()
    };
    let controls = start.iter().filter(|byte| matches!(byte, 0 | 0x0e..=0x1a | 0x1c..=0x1e)).count();
    start.len() >= 32 && is_dense(start) && is_dense(&start[start.len() / 2..]) && 50 * controls > start.len()
}
