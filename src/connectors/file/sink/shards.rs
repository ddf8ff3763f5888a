//! How an updating result is cut into **shards**: ranges of its slices, each of which is written as a whole.
//!
//! A shard is a leaf of the binary tree that halves all slices again and again. Small shards make one changed row
//! cheap, and large ones make few files. So a shard that a few changes touch is split as it is written, and shards that
//! change together are merged.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::connectors::sink::{ALL_SLICES, ResultView, SliceSet};

/// A result stays one shard up to this size, and becomes one again at half of it.
pub const SMALL_RESULT_BYTES: u64 = 1 << 20;

/// Rows that change together are kept in about this many files, unless those would be too small or too large.
const COARSE_FILES: u64 = 256;
const MAX_COARSE_FILE_BYTES: u64 = 128 << 20;

/// Scattered changes split a result into about this many files, unless those would be too small or too large.
const FINE_FILES: u64 = 1024;
const MAX_FINE_FILE_BYTES: u64 = 4 << 20;

/// One write splits a shard into pieces of at most this fraction of it. Halving then gives about sixteen.
const SPLIT_DIVISOR: u64 = 12;

/// Shards are merged only if each fine piece of them has about this many changed slices, and so will change again.
const MERGE_DENSITY: usize = 8;

/// The sizes at which a result's shards are split, as the result estimates its bytes.
#[derive(Clone, Copy)]
pub struct ShardSizes {
    /// For a shard that a few changes touch.
    fine: u64,
    /// For one that changes all over.
    coarse: u64,
}

impl ShardSizes {
    /// The sizes for a result of `total_bytes`, each of whose shards has a file in so many `partitions`.
    ///
    /// Files of up to `min_fine` bytes are never split, and those of up to `min_coarse` only for a few changes.
    pub fn new(total_bytes: u64, partitions: u64, min_fine: u64, min_coarse: u64) -> Self {
        let fine = (total_bytes / FINE_FILES).min(MAX_FINE_FILE_BYTES).max(min_fine);
        let coarse = (total_bytes / COARSE_FILES).min(MAX_COARSE_FILE_BYTES).max(min_coarse).max(fine);
        Self { fine: fine.saturating_mul(partitions), coarse: coarse.saturating_mul(partitions) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    pub slices: Range<u32>,
    /// Whether its files have rows that the checkpoint's state lacks, so that the next write must replace them.
    pub is_provisional: bool,
}

/// The shards of one result, in order. They cover all slices.
///
/// They are stored as their tree in preorder, in base 64: a 1 for a node that is halved, and for a shard a 0 and then
/// whether it is provisional. That is three bits for each shard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shards(Vec<Shard>);

impl Default for Shards {
    fn default() -> Self {
        Self(vec![Shard { slices: ALL_SLICES, is_provisional: false }])
    }
}

fn halves(slices: &Range<u32>) -> [Range<u32>; 2] {
    let middle = slices.start.midpoint(slices.end);
    [slices.start..middle, middle..slices.end]
}

/// The halves of `slices`, each with those of its `shards` that are in it.
fn halves_with_shards<'a>(slices: &Range<u32>, shards: &'a [Shard]) -> [(Range<u32>, &'a [Shard]); 2] {
    let [low, high] = halves(slices);
    let (low_shards, high_shards) = shards.split_at(shards.partition_point(|shard| shard.slices.start < high.start));
    [(low, low_shards), (high, high_shards)]
}

impl Shards {
    pub fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.0.iter()
    }

    /// Whether the next write has anything to do for `view`.
    pub fn is_behind(&self, view: &dyn ResultView) -> bool {
        !view.changed().is_empty() || self.iter().any(|shard| shard.is_provisional)
    }

    /// Cuts the parts of `view` that have `changed` anew, and returns the shards that must be written.
    pub fn advance(
        &mut self,
        view: &(dyn ResultView + 'static),
        changed: &SliceSet,
        sizes: ShardSizes,
    ) -> Vec<Range<u32>> {
        let mut changed: Vec<u32> = changed.iter().collect();
        changed.extend(self.iter().filter(|shard| shard.is_provisional).map(|shard| shard.slices.start));
        changed.sort_unstable();
        changed.dedup();
        let mut cutter = Cutter { view, changed, sizes, shards: Vec::new(), written: Vec::new() };
        cutter.visit(ALL_SLICES, &self.0);
        self.0 = cutter.shards;
        cutter.written
    }
}

/// Works out the shards of one write.
struct Cutter<'a> {
    view: &'a (dyn ResultView + 'static),
    /// The changed slices, in order.
    changed: Vec<u32>,
    sizes: ShardSizes,
    shards: Vec<Shard>,
    written: Vec<Range<u32>>,
}

/// How the changes in a range fall into its pieces of the fine size.
struct Spread {
    pieces: usize,
    changed_pieces: usize,
    changed_slices: usize,
}

impl Cutter<'_> {
    fn changed_in(&self, slices: &Range<u32>) -> &[u32] {
        let before = |limit: u32| self.changed.partition_point(|&slice| slice < limit);
        &self.changed[before(slices.start)..before(slices.end)]
    }

    fn spread(&self, slices: &Range<u32>, bytes: u64) -> Spread {
        let pieces = bytes.div_ceil(self.sizes.fine).min(slices.len() as u64).next_power_of_two() as usize;
        let width = (slices.len() / pieces) as u32;
        let changed = self.changed_in(slices);
        let changed_pieces = changed.chunk_by(|a, b| a / width == b / width).count();
        Spread { pieces, changed_pieces, changed_slices: changed.len() }
    }

    /// Decides on `slices`, which the `old` shards cover exactly.
    fn visit(&mut self, slices: Range<u32>, old: &[Shard]) {
        if self.changed_in(&slices).is_empty() {
            self.shards.extend_from_slice(old);
            return;
        }
        let bytes = self.view.estimated_bytes(slices.clone());
        if old.len() == 1 {
            let max_bytes = self.max_bytes_after_split(&slices, bytes);
            for piece in self.view.divide(slices, max_bytes) {
                self.write(piece);
            }
        } else if self.should_merge(&slices, bytes) {
            self.write(slices);
        } else {
            for (half, old) in halves_with_shards(&slices, old) {
                self.visit(half, old);
            }
        }
    }

    /// How large the pieces of a changed shard may be.
    fn max_bytes_after_split(&self, slices: &Range<u32>, bytes: u64) -> u64 {
        if *slices == ALL_SLICES && bytes <= SMALL_RESULT_BYTES {
            return bytes;
        }
        // Each limit has some slack above the size that a split or a merge leaves, so that neither is soon undone.
        let spread = self.spread(slices, bytes);
        let is_sparse = 2 * spread.changed_pieces <= spread.pieces;
        if is_sparse && bytes > self.sizes.fine.saturating_mul(2) {
            (bytes / SPLIT_DIVISOR).clamp(self.sizes.fine, self.sizes.coarse)
        } else if bytes > self.sizes.coarse.saturating_mul(2) {
            self.sizes.coarse
        } else {
            bytes
        }
    }

    fn should_merge(&self, slices: &Range<u32>, bytes: u64) -> bool {
        let has_shrunk = bytes <= if *slices == ALL_SLICES { SMALL_RESULT_BYTES / 2 } else { self.sizes.fine / 2 };
        if has_shrunk || bytes > self.sizes.coarse {
            return has_shrunk;
        }
        let spread = self.spread(slices, bytes);
        spread.changed_pieces == spread.pieces
            && spread.changed_slices >= (MERGE_DENSITY * spread.pieces).min(slices.len())
    }

    fn write(&mut self, slices: Range<u32>) {
        let is_provisional = self.view.provisional().intersects(slices.clone());
        self.written.push(slices.clone());
        self.shards.push(Shard { slices, is_provisional });
    }
}

fn write_tree(slices: Range<u32>, shards: &[Shard], bits: &mut Vec<bool>) {
    if let [shard] = shards {
        bits.extend([false, shard.is_provisional]);
        return;
    }
    bits.push(true);
    for (half, shards) in halves_with_shards(&slices, shards) {
        write_tree(half, shards, bits);
    }
}

/// `None` if `bits` are not a tree.
fn read_tree(slices: Range<u32>, bits: &mut impl Iterator<Item = bool>, shards: &mut Vec<Shard>) -> Option<()> {
    if !bits.next()? {
        shards.push(Shard { slices, is_provisional: bits.next()? });
        return Some(());
    }
    if slices.len() == 1 {
        return None;
    }
    halves(&slices).into_iter().try_for_each(|half| read_tree(half, bits, shards))
}

impl From<Shards> for String {
    fn from(shards: Shards) -> Self {
        let mut bits = Vec::new();
        write_tree(ALL_SLICES, &shards.0, &mut bits);
        let byte_of = |bits: &[bool]| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit));
        STANDARD_NO_PAD.encode(bits.chunks(8).map(byte_of).collect::<Vec<u8>>())
    }
}

impl TryFrom<String> for Shards {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const DAMAGED: &str = "the shards of a result are damaged";
        let bytes = STANDARD_NO_PAD.decode(text).map_err(|_| DAMAGED)?;
        let mut bits = bytes.into_iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        let mut shards = Vec::new();
        read_tree(ALL_SLICES, &mut bits, &mut shards).ok_or(DAMAGED)?;
        Ok(Self(shards))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::RecordBatch;

    use super::*;

    const MIN_FILE_BYTES: u64 = 64 << 10;

    /// A result whose slices are all of one size.
    struct EvenResult {
        slice_bytes: u64,
        no_slices: SliceSet,
    }

    impl ResultView for EvenResult {
        fn id(&self) -> u64 {
            0
        }

        fn changed(&self) -> &SliceSet {
            &self.no_slices
        }

        fn provisional(&self) -> &SliceSet {
            &self.no_slices
        }

        fn estimated_bytes(&self, slices: Range<u32>) -> u64 {
            self.slice_bytes * slices.len() as u64
        }

        fn read(&self, _: Range<u32>) -> crate::Result<Vec<RecordBatch>> {
            Ok(Vec::new())
        }
    }

    /// Makes one write, and gives how many bytes it has.
    fn write(shards: &mut Shards, slice_bytes: u64, changed: &SliceSet) -> u64 {
        let view = EvenResult { slice_bytes, no_slices: SliceSet::default() };
        let sizes = ShardSizes::new(view.estimated_bytes(ALL_SLICES), 1, MIN_FILE_BYTES, MIN_FILE_BYTES);
        let before = shards.clone();
        let written = shards.advance(&view, changed, sizes);
        for shard in shards.iter().filter(|shard| !written.contains(&shard.slices)) {
            assert!(before.0.contains(shard) && !changed.intersects(shard.slices.clone()));
        }
        assert_eq!(Shards::try_from(String::from(shards.clone())).as_ref(), Ok(&*shards));
        written.into_iter().map(|slices| view.estimated_bytes(slices)).sum()
    }

    #[test]
    fn shards_split_for_few_changes_and_merge_for_many() {
        let slice_bytes = 16 << 10;
        let mut shards = Shards::default();
        let whole = write(&mut shards, slice_bytes, &SliceSet::all());
        assert_eq!(shards.0.len() as u64, COARSE_FILES);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let mut changed = SliceSet::default();
            changed.insert(rng.u32(ALL_SLICES));
            write(&mut shards, slice_bytes, &changed);
            assert_eq!(write(&mut shards, slice_bytes, &changed), whole / FINE_FILES);
        }
        write(&mut shards, slice_bytes, &SliceSet::all());
        assert_eq!(shards.0.len() as u64, COARSE_FILES);
        write(&mut shards, 1, &SliceSet::all());
        assert_eq!(shards, Shards::default());
    }
}
