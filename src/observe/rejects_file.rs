//! The file of late and bad rows, and the warnings about them.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::reject::{Reject, RejectKind, lines_of};
use super::rejects_objects::{new_rejects_object, put_rejects_object};
use super::rotation::{rotate, rotated_name};
use crate::types::readable_seconds;
use crate::{Error, Result};

/// How many late rows, and how many bad ones, get a warning of their own.
const MAX_SINGLE_WARNINGS: u64 = 3;

/// How often the other rejects are summed up in a warning.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How many of the newest rejects are kept for the dashboard.
const MAX_LATEST: usize = 20;

#[derive(Debug)]
pub struct RejectsFile {
    path: PathBuf,
    file: Option<File>,
    /// Whether the user chose the path.
    is_named: bool,
    /// Lines that wait for a checkpoint, while a job has one.
    pub held: Option<Vec<u8>>,
    pub latest: VecDeque<Reject>,
    late_count: u64,
    bad_count: u64,
    /// Whether there are rejects that no warning has counted yet.
    has_unreported: bool,
    /// The watermark delay that would have kept all late rows.
    delay_needed: Duration,
    last_warning: Instant,
}

impl RejectsFile {
    pub fn new(path: Option<PathBuf>) -> Self {
        let started = chrono::Utc::now().format("%Y%m%dT%H%M%SZ");
        Self {
            is_named: path.is_some(),
            held: None,
            path: path.unwrap_or_else(|| format!(".weir/rejects-{started}-{}.jsonl", std::process::id()).into()),
            file: None,
            latest: VecDeque::new(),
            late_count: 0,
            bad_count: 0,
            has_unreported: false,
            delay_needed: Duration::ZERO,
            last_warning: Instant::now(),
        }
    }

    fn is_unused(&self) -> bool {
        self.late_count + self.bad_count == 0
    }

    pub fn path_in_use(&self) -> Option<PathBuf> {
        if self.is_unused() { None } else { Some(self.path.clone()) }
    }

    /// Holds lines back from now on. They are for `default`, unless a file was named or is in use.
    pub fn hold(&mut self, default: Option<PathBuf>) {
        self.held = Some(Vec::new());
        if let Some(default) = default
            && !self.is_named
            && self.is_unused()
        {
            self.path = default;
        }
    }

    pub fn take_held(&mut self) -> (PathBuf, Vec<u8>) {
        (self.path.clone(), self.held.as_mut().map(std::mem::take).unwrap_or_default())
    }

    pub fn append(&mut self, rejects: &[Reject]) -> Result<()> {
        self.write(rejects).map_err(|error| {
            Error::io(format_args!("keep late and bad rows in {}", self.path.display()), error)
                .with_help("name a file that can be written with --rejects")
        })?;
        self.report(rejects);
        Ok(())
    }

    /// Counts rejects that are written or held, and warns of them.
    pub fn report(&mut self, rejects: &[Reject]) {
        let is_first = self.is_unused();
        self.latest.extend(rejects[rejects.len().saturating_sub(MAX_LATEST)..].iter().cloned());
        self.latest.drain(..self.latest.len().saturating_sub(MAX_LATEST));
        for reject in rejects {
            let count = if reject.kind == RejectKind::Late { &mut self.late_count } else { &mut self.bad_count };
            *count += 1;
            self.delay_needed = self.delay_needed.max(reject.delay_needed.unwrap_or_default());
            if *count > MAX_SINGLE_WARNINGS {
                self.has_unreported = true;
            } else if let Some(line) = reject.line {
                tracing::warn!("{} row at {}:{line}: {}", reject.kind.name(), reject.source, reject.reason());
            } else {
                tracing::warn!("bad row in the result of {}: {}", reject.source, reject.reason());
            }
        }
        if is_first {
            tracing::warn!("late and bad rows are kept in {}", self.path.display());
        }
        if self.last_warning.elapsed() >= WARNING_INTERVAL {
            self.warn_of_the_rest();
        }
    }

    pub fn warn_of_the_rest(&mut self) {
        if !self.has_unreported {
            return;
        }
        self.has_unreported = false;
        self.last_warning = Instant::now();
        let advice = match self.delay_needed.as_secs() {
            0 => String::new(),
            seconds => format!("; a watermark delay of {} would have kept the late ones", readable_seconds(seconds)),
        };
        let path = self.path.display();
        tracing::warn!("{} late and {} bad rows so far, kept in {path}{advice}", self.late_count, self.bad_count);
    }

    fn write(&mut self, rejects: &[Reject]) -> io::Result<()> {
        let mut lines = lines_of(rejects);
        if let Some(held) = &mut self.held {
            held.append(&mut lines);
            return Ok(());
        }
        if let Some(object) = new_rejects_object(&self.path) {
            return put_rejects_object(&object, lines);
        }
        if let Some(rotated) = rotated_name(&self.path) {
            rotate(&self.path, &rotated)?;
            self.file = None;
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                if let Some(directory) = self.path.parent() {
                    fs::create_dir_all(directory)?;
                }
                self.file.insert(File::options().append(true).create(true).open(&self.path)?)
            }
        };
        file.write_all(&lines)
    }
}
