//! The names that log rotation gives to files.

use crate::formats::Compression;

/// A number of this many digits in a name is taken for a date.
const DATE_DIGITS: usize = 8;

fn uncompressed(name: &str) -> &str {
    &name[..name.len() - Compression::of(name).extension().len()]
}

/// `name` up to each place where a number or a date may have been added to it, shortest first.
fn without_numbers(name: &str) -> impl Iterator<Item = &str> {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || ".-_T".contains(letter)).len();
    name[stem..].match_indices(['.', '-', '_']).map(move |(at, _)| &name[..stem + at])
}

/// The names that `name` may be a copy of: `a.log` for `a.log.1`, `a.log.gz`, `a.1.log` and `a-20240131.log`.
/// `a-2.log` is a file of its own.
pub fn earlier_names(name: &str) -> impl Iterator<Item = String> {
    let plain = uncompressed(name);
    let (stem, extension) = plain.rsplit_once('.').unwrap_or_default();
    let is_rotated = move |own: &&str| stem[own.len()..].starts_with('.') || stem.len() - own.len() > DATE_DIGITS;
    let numbered_within = without_numbers(stem).filter(is_rotated).map(move |stem| format!("{stem}.{extension}"));
    without_numbers(plain).chain((plain != name).then_some(plain)).map(str::to_owned).chain(numbered_within)
}

/// Whether the name alone says that it is a rotation of `original`, as `feed-2` does not of `feed`.
pub fn is_rotation_of(name: &str, original: &str) -> bool {
    let has_extension = std::path::Path::new(original).extension().is_some();
    without_numbers(uncompressed(name)).any(|it| it == original)
        && (has_extension || name[original.len()..].starts_with('.'))
}

/// The name that `name` is a rotation of, or else itself.
pub fn original_name(name: &str) -> &str {
    without_numbers(uncompressed(name)).find(|original| is_rotation_of(name, original)).unwrap_or(name)
}
