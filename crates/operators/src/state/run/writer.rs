//! Writes a run. Its sections may be written by several threads at once.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BufMut;
use parking_lot::Mutex;
use weir_core::{Error, Result};

use super::filter::BloomFilter;
use super::section::{BlockList, SectionCache, TIMER_BYTES};
use super::{Extent, MAGIC, Run, RunData, RunDirectory, RunFile, Section};
use crate::state::KeyGroup;
use crate::state::record::{NO_TIMER, Record, TOMBSTONE};

/// A run with fewer bytes of records than this gets no file.
const MAX_INLINE_BYTES: u64 = 128 << 10;

/// A lookup reads a whole block, and the list of blocks is kept in memory.
const BLOCK_BYTES: usize = 1 << 10;
const TIMERS_PER_BLOCK: usize = 128;

/// A section is written in pieces of about this size.
const BUFFER_BYTES: usize = 1 << 20;

enum Output {
    Inline(Mutex<Vec<u8>>),
    File { file: RunFile, size: AtomicU64 },
}

pub struct RunWriter {
    id: u64,
    output: Output,
    sections: Mutex<Vec<Section>>,
}

impl RunWriter {
    /// For a run that will have about `record_bytes`.
    pub fn new(directory: &RunDirectory, record_bytes: u64) -> Result<Self> {
        let id = directory.next_id();
        let output = if record_bytes < MAX_INLINE_BYTES {
            Output::Inline(Mutex::default())
        } else {
            Output::File { file: directory.create(id)?, size: AtomicU64::new(0) }
        };
        Ok(Self { id, output, sections: Mutex::default() })
    }

    /// Gives the offset at which it has put `bytes`.
    fn append(&self, bytes: &[u8]) -> Result<u64> {
        match &self.output {
            Output::Inline(all) => {
                let mut all = all.lock();
                all.extend_from_slice(bytes);
                Ok((all.len() - bytes.len()) as u64)
            }
            Output::File { file, size } => {
                let offset = size.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                file.file.write_all_at(bytes, offset).map_err(|error| {
                    Error::io(format_args!("write state to {}", file.name()), error)
                        .with_help("make room on that disk, or name another with --state; and run the job again")
                })?;
                Ok(offset)
            }
        }
    }

    pub fn section(&self, group: KeyGroup) -> SectionWriter<'_> {
        SectionWriter {
            run: self,
            group,
            buffer: Vec::new(),
            block_start: 0,
            blocks: BlockList::default(),
            written_blocks: 0,
            hashes: Vec::new(),
            timers: Vec::new(),
            record_bytes: 0,
            latest_timer: i64::MIN,
        }
    }

    /// Writes the section of `group`, from `records` that stand back to back in any order. No key is there twice.
    pub fn write_unsorted(&self, group: KeyGroup, records: &[u8]) -> Result<()> {
        let records: Vec<Record> = Record::all_in(records).collect();
        let with_hash = |(index, record): (usize, &Record)| u64::from(record.hash()) << u32::BITS | index as u64;
        let mut order: Vec<u64> = records.iter().enumerate().map(with_hash).collect();
        order.sort_unstable();
        let mut section = self.section(group);
        for index in order {
            section.push(records[index as u32 as usize])?;
        }
        section.finish()
    }

    /// Gives the run, unless it has no records.
    pub fn finish(self) -> Result<Option<Arc<Run>>> {
        let mut sections = std::mem::take(&mut *self.sections.lock());
        if sections.is_empty() {
            return Ok(None);
        }
        sections.sort_by_key(|section| section.group);
        let mut directory = Vec::new();
        for section in &sections {
            section.put(&mut directory);
        }
        let mut footer = Vec::new();
        Extent::of(&directory, self.append(&directory)?).put(&mut footer);
        footer.extend_from_slice(MAGIC);
        let size = self.append(&footer)? + footer.len() as u64;
        let data = match self.output {
            Output::Inline(bytes) => RunData::Inline(bytes.into_inner()),
            Output::File { file, .. } => RunData::File(file),
        };
        Ok(Some(Arc::new(Run { id: self.id, data, size, sections })))
    }
}

/// Takes the records of one key group, in the order of their hashes.
pub struct SectionWriter<'a> {
    run: &'a RunWriter,
    group: KeyGroup,
    buffer: Vec<u8>,
    /// Where in `buffer` the block starts that is being filled.
    block_start: usize,
    blocks: BlockList,
    /// How many blocks are in the run. The offsets of the others are from the start of `buffer`.
    written_blocks: usize,
    hashes: Vec<u32>,
    timers: Vec<(i64, u32)>,
    record_bytes: u64,
    latest_timer: i64,
}

impl SectionWriter<'_> {
    #[inline]
    pub fn push(&mut self, record: Record) -> Result<()> {
        let hash = record.hash();
        if self.buffer.len() - self.block_start >= BLOCK_BYTES && self.hashes.last() != Some(&hash) {
            self.end_block();
            if self.buffer.len() >= BUFFER_BYTES {
                self.write_blocks()?;
            }
        }
        self.buffer.extend_from_slice(record.bytes());
        self.hashes.push(hash);
        if !record.has(TOMBSTONE) {
            let timer = record.timer();
            self.latest_timer = self.latest_timer.max(timer);
            if timer != NO_TIMER {
                self.timers.push((timer, hash));
            }
        }
        Ok(())
    }

    fn end_block(&mut self) {
        let block = &self.buffer[self.block_start..];
        self.blocks.first_hashes.push(Record(block).hash());
        self.blocks.extents.push(Extent::of(block, self.block_start as u64));
        self.block_start = self.buffer.len();
    }

    fn write_blocks(&mut self) -> Result<()> {
        let offset = self.run.append(&self.buffer)?;
        for extent in &mut self.blocks.extents[self.written_blocks..] {
            extent.offset += offset;
        }
        self.written_blocks = self.blocks.extents.len();
        self.record_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        self.block_start = 0;
        Ok(())
    }

    /// Writes the timer blocks, and gives their list.
    fn write_timers(&mut self) -> Result<Vec<u8>> {
        let mut list = Vec::new();
        if self.timers.is_empty() {
            return Ok(list);
        }
        self.timers.sort_unstable_by_key(|&(time, _)| time);
        for &(time, hash) in &self.timers {
            self.buffer.put_i64_le(time);
            self.buffer.put_u32_le(hash);
        }
        let mut offset = self.run.append(&self.buffer)?;
        for (timers, block) in
            self.timers.chunks(TIMERS_PER_BLOCK).zip(self.buffer.chunks(TIMERS_PER_BLOCK * TIMER_BYTES))
        {
            list.put_i64_le(timers[0].0);
            Extent::of(block, offset).put(&mut list);
            offset += block.len() as u64;
        }
        Ok(list)
    }

    pub fn finish(mut self) -> Result<()> {
        if self.hashes.is_empty() {
            return Ok(());
        }
        self.end_block();
        self.write_blocks()?;
        let parts = [self.blocks.to_bytes(), BloomFilter::of(&self.hashes).to_bytes(), self.write_timers()?];
        let mut offset = self.run.append(&parts.concat())?;
        let [block_list, filter, timer_list] = parts.map(|part| {
            let extent = Extent::of(&part, offset);
            offset = extent.end();
            extent
        });
        self.run.sections.lock().push(Section {
            group: self.group,
            record_count: self.hashes.len() as u64,
            record_bytes: self.record_bytes,
            earliest_timer: self.timers.first().map_or(NO_TIMER, |&(time, _)| time),
            latest_timer: self.latest_timer,
            block_list,
            filter,
            timer_list,
            cache: SectionCache::default(),
        });
        Ok(())
    }
}
