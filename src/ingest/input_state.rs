//! How far one file or connection has been decoded.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weir_decode::{Layout, MAX_RECORD_BYTES, line_at};

use crate::Result;
use crate::connectors::source::{FilePosition, Position, RestoredInput};
use crate::disk::Blob;
use crate::formats::Decoder;

/// A record this long gets room for the longest at once, since each step of growing would leave a copy behind.
const LONG_RECORD_BYTES: usize = 1 << 20;

pub struct Input {
    pub name: Arc<str>,
    pub layout: Option<Arc<Layout>>,
    /// The first bytes, from which a later run works out the layout again. They are kept only for a checkpoint.
    pub start: Option<Blob>,
    /// An unfinished record.
    pub carry: Vec<u8>,
    /// Whether the rest of an oversized line is being dropped.
    pub skipping: bool,
    /// Whether its last line was taken at a CR, so that an LF which comes next belongs to that line.
    pub follows_return: bool,
    /// Why each of its lines is a bad row, as after a header that contradicts the columns.
    pub refusal: Option<String>,
    /// Whether the source has sent all that the input has now.
    pub is_caught_up: bool,
    /// The number of the next line, from 1.
    pub line: u64,
    /// How many rows and bad records it has given in this run.
    pub count: u64,
    /// Whether a chunk of it has been handed to a core, so that the next is not its start.
    pub started: bool,
    /// Where its source goes on, if it is a partition.
    pub source_position: Position,
    pub position: Option<FilePosition>,
}

/// What a checkpoint keeps of an input. It has the header and not the layout, since a query may come to read
/// other columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputState {
    name: String,
    start: Option<Blob>,
    carry: Blob,
    skipping: bool,
    line: u64,
    pub position: Option<FilePosition>,
    #[serde(flatten)]
    source_position: Position,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    follows_return: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
}

impl InputState {
    /// What its source needs to go on with it.
    pub fn for_source(&self) -> RestoredInput {
        RestoredInput { name: self.name.clone(), position: self.source_position.clone(), file: self.position.clone() }
    }

    /// Its name and position, if it is a partition that has one.
    pub fn partition(&self) -> Option<(String, Position)> {
        (!self.source_position.is_empty()).then(|| (self.name.clone(), self.source_position.clone()))
    }

    /// How many lines have been read. `None` in the middle of a record.
    pub fn whole_lines(&self) -> Option<u64> {
        (self.carry.0.is_empty() && !self.skipping).then_some(self.line - 1)
    }
}

impl Input {
    pub fn new(name: Arc<str>) -> Self {
        Self {
            name,
            layout: None,
            start: None,
            carry: vec![],
            skipping: false,
            follows_return: false,
            refusal: None,
            is_caught_up: false,
            line: 1,
            count: 0,
            started: false,
            source_position: Position::default(),
            position: None,
        }
    }

    pub fn state(&self) -> InputState {
        let Self { name, start, carry, skipping, line, position, .. } = self;
        InputState {
            name: name.to_string(),
            start: start.clone(),
            carry: Blob(carry.clone()),
            skipping: *skipping,
            line: *line,
            position: position.clone(),
            source_position: self.source_position.clone(),
            follows_return: self.follows_return,
            refusal: self.refusal.clone(),
        }
    }

    pub fn restored(
        InputState { name, start, carry, skipping, line, position, source_position, follows_return, refusal }: InputState,
        decoder: &Decoder,
    ) -> Result<Self> {
        let layout =
            |Blob(start): &Blob| decoder.layout_of(start, &name).map(|it| it.unwrap_or_else(|| decoder.usual_layout()));
        let layout = start.as_ref().map(layout).transpose()?;
        Ok(Self {
            started: layout.is_some(),
            is_caught_up: position.as_ref().is_none_or(|position| position.is_read),
            follows_return,
            refusal,
            layout,
            start,
            carry: carry.0,
            skipping,
            line,
            position,
            source_position,
            ..Self::new(name.into())
        })
    }

    /// Keeps about as few of the input's first `bytes` as tell its `layout`.
    pub fn keep_start(&mut self, bytes: &[u8], layout: &Layout, decoder: &Decoder) {
        let ends = std::iter::successors(line_at(bytes, 0), |&(_, next)| line_at(bytes, next)).map(|(_, next)| next);
        let ends = (1_usize..).zip(ends).filter(|(lines, _)| lines.is_power_of_two()).map(|(_, end)| end);
        let tells =
            |&end: &usize| decoder.layout_of(&bytes[..end], &self.name).is_ok_and(|it| it.as_deref() == Some(layout));
        let end = [0].into_iter().chain(ends).chain([bytes.len()]).find(tells);
        self.start = Some(Blob(bytes[..end.unwrap_or(0)].into()));
    }

    /// Whether a chunk that was decoded with `layout`, as if it began at a record, was decoded rightly.
    pub fn confirms(&self, layout: Option<&Arc<Layout>>) -> bool {
        let is_at_record = self.carry.is_empty() && !self.skipping && !self.follows_return;
        is_at_record && self.refusal.is_none() && layout == self.layout.as_ref()
    }

    /// Whether `bytes` only make the unfinished record longer, so that decoding it again would tell nothing new.
    pub fn is_only_extended_by(&self, bytes: &[u8]) -> bool {
        !self.carry.ends_with(b"\r") && memchr::memchr2(b'\n', b'\r', bytes).is_none()
    }

    /// The bytes to read next: the unfinished record, and then `bytes`. With `skips_hole`, NULs at the input's start go.
    ///
    /// A writer that keeps its offset leaves such a hole when its file is truncated under it.
    pub fn join(&mut self, mut bytes: &[u8], skips_hole: bool) -> Vec<u8> {
        if skips_hole && self.layout.is_none() && self.carry.is_empty() {
            bytes = &bytes[bytes.iter().position(|&byte| byte != 0).unwrap_or(bytes.len())..];
        }
        if !bytes.is_empty() && std::mem::take(&mut self.follows_return) {
            bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
        }
        if self.skipping {
            let next_line = line_at(bytes, 0).map(|(_, next)| next);
            bytes = &bytes[next_line.unwrap_or(bytes.len())..];
            self.skipping = next_line.is_none();
            self.line += u64::from(!self.skipping);
        }
        let mut joined = std::mem::take(&mut self.carry);
        if joined.len() >= LONG_RECORD_BYTES {
            joined.reserve_exact(MAX_RECORD_BYTES.saturating_sub(joined.len()));
        }
        joined.extend_from_slice(bytes);
        joined
    }
}
