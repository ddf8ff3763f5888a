//! What a checkpoint keeps of a stream's event time. It is stored as JSON, so the names of fields must not change.

use std::collections::BTreeMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::input::{InputProgress, LONG_AGO, MaxEventTime, NO_TIME};
use super::strays::Strays;
use super::{InputKind, NO_WATERMARK, WatermarkTracker};

/// What a checkpoint keeps of a [`WatermarkTracker`], beside the [`InputProgress`] of each input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatermarkState {
    watermark: i64,
    /// The newest watermark of any input.
    newest: Option<i64>,
    #[serde(default)]
    last_row_at: Option<i64>,
    #[serde(default)]
    brief_inputs: MaxEventTime,
    #[serde(default)]
    strays: Option<Strays>,
    #[serde(default)]
    floors: BTreeMap<String, i64>,
}

impl WatermarkState {
    /// The state after one file of a backlog, of which others are unread and hold the watermark where it was `before`.
    pub fn after_backlog(self, before: Option<Self>) -> Self {
        let watermark = before.as_ref().map_or(NO_WATERMARK, |before| before.watermark);
        let newest = self.newest.max(before.and_then(|before| before.newest));
        Self { watermark, newest, ..self }
    }
}

impl<K: Clone + Ord + Hash> WatermarkTracker<K> {
    /// What a checkpoint keeps of the stream as a whole.
    pub fn state(&self) -> WatermarkState {
        WatermarkState {
            watermark: self.watermark,
            newest: (self.newest > NO_TIME).then(|| self.newest.saturating_sub(self.delay)),
            last_row_at: Some(self.last_row_at),
            brief_inputs: self.brief_inputs,
            strays: self.strays,
            floors: self.floors.clone(),
        }
    }

    /// What a checkpoint keeps of one `input`.
    pub fn input(&self, input: &K) -> Option<InputProgress> {
        self.inputs.get(input).cloned()
    }

    /// Goes on from a checkpoint.
    ///
    /// A file or partition that gained nothing while the job was down was quiet all that time. Of a sender, nobody
    /// knows.
    pub fn restore(&mut self, state: Option<WatermarkState>, inputs: impl Iterator<Item = (K, Option<InputProgress>)>) {
        let keeps_rows = self.kind != InputKind::Senders;
        if let Some(state) = state {
            self.watermark = state.watermark;
            self.newest = match state.newest {
                None | Some(NO_WATERMARK) => NO_TIME,
                Some(watermark) => watermark.saturating_add(self.delay),
            };
            self.brief_inputs = state.brief_inputs;
            self.strays = state.strays;
            self.floors = state.floors;
            if keeps_rows {
                self.last_row_at = state.last_row_at.unwrap_or(self.last_row_at);
            }
        }
        for (input, input_state) in inputs {
            let mut input_state =
                input_state.unwrap_or(InputProgress { quiet_since: Some(LONG_AGO), ..InputProgress::default() });
            if !keeps_rows {
                input_state.quiet_since = Some(self.listened_at);
            }
            self.insert(input, input_state);
        }
    }
}
