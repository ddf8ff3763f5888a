//! The watermark of a stream, under a wall clock that the tests move.

use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_core::types::{DAY, HOUR, SECOND};
use weir_operators::{FilePreview, InputKind, InputProgress, Obstacle, WatermarkTracker};

/// How long an input may have nothing before it is quiet.
const QUIET_LIMIT: i64 = 30 * SECOND;

/// So many stray times in a row may be believed at once.
const MANY_ROWS: usize = 1000;

/// The inputs of the tests have numbers below this.
const MAX_INPUTS: u32 = 1000;

/// The wall clock at the start of each test.
const START: i64 = 20_000 * DAY;

/// A tracker with no delay, and the wall clock.
struct Rig {
    tracker: WatermarkTracker<u32>,
    kind: InputKind,
    now: i64,
}

impl Rig {
    fn new(kind: InputKind, idle_timeout: Option<i64>) -> Self {
        Self { tracker: WatermarkTracker::new(kind, 0, idle_timeout, START), kind, now: START }
    }

    fn connect(&mut self, input: u32) {
        self.tracker.note_event(self.now);
        self.tracker.open(input);
        self.tracker.caught_up(&input);
    }

    /// Gives how many of the `times` were behind the watermark.
    fn send(&mut self, input: u32, times: &[i64]) -> usize {
        self.tracker.note_event(self.now);
        self.tracker.observe(&input, times, self.now).len()
    }

    fn add_file(&mut self, input: u32, times: &[i64]) {
        self.tracker.note_event(self.now);
        self.tracker.open(input);
        self.send(input, times);
        self.tracker.caught_up(&input);
    }

    /// Reads a backlog of files, each with its times and when it was written to. Gives the watermark after each, and
    /// how many rows were behind it.
    fn read_backlog(&mut self, files: &[(Vec<i64>, Option<i64>)], is_previewed: bool) -> (Vec<i64>, usize) {
        (0..files.len() as u32).for_each(|input| self.tracker.open(input));
        for (input, (times, written_at)) in (0..).zip(files).filter(|_| is_previewed) {
            let head = &times[..times.len().min(3)];
            let preview = FilePreview { times: head, is_whole: head == times, written_at: *written_at };
            self.tracker.preview(&input, preview, self.now);
        }
        let mut watermarks = Vec::new();
        let mut behind = 0;
        for (input, (times, _)) in (0..).zip(files) {
            behind += times.chunks(2).map(|times| self.send(input, times)).sum::<usize>();
            self.tracker.caught_up(&input);
            watermarks.push(self.tracker.watermark());
        }
        (watermarks, behind)
    }

    fn listen_for(&mut self, time: i64) {
        for _ in 0..time / (SECOND / 10) {
            self.now += SECOND / 10;
            self.tracker.tick(self.now);
        }
    }

    /// The rig of the next run, which starts after `downtime`.
    fn restarted(&self, downtime: i64) -> Self {
        fn stored<T: Serialize + DeserializeOwned>(value: &T) -> T {
            serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
        }
        let now = self.now + downtime;
        let mut tracker = WatermarkTracker::new(self.kind, 0, None, now);
        let inputs = (0..MAX_INPUTS).filter_map(|input| Some((input, Some(stored(&self.tracker.input(&input)?)))));
        tracker.restore(Some(stored(&self.tracker.state())), inputs);
        Self { tracker, kind: self.kind, now }
    }
}

#[test]
fn a_quiet_input_lets_go_without_another_row() {
    let mut rig = Rig::new(InputKind::Files, None);
    rig.add_file(1, &[0, 1]);
    rig.add_file(2, &[8, 9]);
    rig.listen_for(QUIET_LIMIT - SECOND);
    assert_eq!(rig.tracker.watermark(), 1);
    rig.listen_for(3 * SECOND);
    assert_eq!(rig.tracker.watermark(), 9);
    assert!(!rig.tracker.needs_ticks());
}

#[test]
fn the_watermark_moves_through_files_that_follow_each_other() {
    let files = [(vec![0, 5, 9], None), (vec![], None), (vec![10], Some(START - 1)), (vec![20, 25, 29], Some(START))];
    assert_eq!(Rig::new(InputKind::Files, None).read_backlog(&files, true), (vec![9, 9, 10, 29], 0));
}

#[test]
fn a_file_of_a_backlog_that_may_have_a_writer_holds_the_watermark() {
    let overlapping = (vec![0, 12], None);
    let written_last = (vec![0, 9], Some(START));
    let just_made = (vec![], Some(START));
    for (file, watermark) in [(overlapping, 12), (written_last, 9), (just_made, i64::MIN)] {
        let (watermarks, _) = Rig::new(InputKind::Files, None).read_backlog(&[file, (vec![10, 30], None)], true);
        assert_eq!(watermarks[1], watermark);
    }
}

#[test]
fn previews_make_no_row_of_a_backlog_late() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut random_file = |_| {
            let mut time = rng.i64(0..10 * HOUR);
            let mut times = Vec::new();
            for _ in 0..rng.usize(..7) {
                time += rng.i64(-HOUR / 4..HOUR);
                times.push([time, time, time, time + 3 * HOUR, time - 3 * HOUR, START + DAY][rng.usize(..6)]);
            }
            (times, None)
        };
        let files: Vec<_> = (0..6).map(&mut random_file).collect();
        let behind = |is_previewed| Rig::new(InputKind::Files, None).read_backlog(&files, is_previewed).1;
        assert_eq!(behind(true), behind(false), "seed {seed}");
    }
}

#[test]
fn a_pause_of_the_job_makes_no_input_quiet() {
    for quiet_before in [0, 2 * QUIET_LIMIT] {
        let mut rig = Rig::new(InputKind::Senders, None);
        for input in [1, 2] {
            rig.connect(input);
            rig.send(input, &[0, 1]);
        }
        rig.listen_for(quiet_before);
        rig.now += 10 * QUIET_LIMIT;
        rig.tracker.tick(rig.now);
        assert_eq!(rig.send(1, &[2, 50, 100]) + rig.send(2, &[2, 50, 90]), 0);
        rig.listen_for(SECOND);
        assert_eq!(rig.tracker.watermark(), 90);
    }
}

#[test]
fn senders_that_connect_during_a_pause_are_waited_for() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.connect(1);
    rig.send(1, &[0, 1]);
    rig.now += 10 * SECOND;
    rig.send(1, &[2, 100]);
    rig.connect(2);
    assert_eq!(rig.send(2, &[2, 90]), 0);
    rig.listen_for(SECOND);
    assert_eq!(rig.tracker.watermark(), 90);
}

#[test]
fn the_watermark_of_a_job_that_is_always_slow_still_moves() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.connect(1);
    for time in 0..=100 {
        rig.now += SECOND;
        rig.send(1, &[time]);
    }
    assert_eq!(rig.tracker.watermark(), 100);
}

#[test]
fn a_sender_that_does_not_come_back_is_waited_for_until_it_is_quiet() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.tracker.await_senders(2);
    rig.connect(1);
    rig.listen_for(QUIET_LIMIT - SECOND);
    rig.send(1, &[1, 2]);
    assert_eq!((rig.tracker.watermark(), rig.tracker.obstacle()), (i64::MIN, Obstacle::AbsentSenders(1)));
    rig.listen_for(2 * SECOND);
    assert_eq!(rig.tracker.watermark(), 2);
}

#[test]
fn a_sender_whose_clock_was_reset_lets_go() {
    let mut rig = Rig::new(InputKind::Senders, None);
    for input in [1, 2] {
        rig.connect(input);
        rig.send(input, &[START, START]);
    }
    for second in 0..32 {
        rig.listen_for(SECOND);
        rig.send(1, &[second * SECOND]);
        rig.send(2, &[rig.now]);
    }
    assert_eq!(rig.tracker.watermark(), rig.now);
}

#[test]
fn a_burst_from_the_future_is_not_the_whole_feed() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.connect(1);
    rig.send(1, &[START, START]);
    rig.connect(2);
    rig.send(2, &[START + 8 * HOUR; 2 * MANY_ROWS]);
    rig.tracker.end(&1);
    rig.connect(3);
    assert_eq!(rig.send(3, &[START + 1]), 0);
}

#[test]
fn connections_that_stay_open_after_their_one_row_move_time() {
    let mut rig = Rig::new(InputKind::Senders, None);
    for input in 0..40 {
        rig.listen_for(SECOND);
        rig.connect(input);
        rig.send(input, &[rig.now]);
    }
    assert_eq!(rig.tracker.watermark(), rig.now - QUIET_LIMIT + SECOND);
}

#[test]
fn a_pause_is_no_idle_time() {
    let mut rig = Rig::new(InputKind::Senders, Some(SECOND));
    rig.connect(1);
    rig.send(1, &[0, 1]);
    rig.now += QUIET_LIMIT;
    rig.tracker.tick(rig.now);
    assert_eq!(rig.send(1, &[2]), 0);
}

#[test]
fn the_time_spent_on_one_file_makes_no_other_quiet() {
    let mut rig = Rig::new(InputKind::Files, None);
    rig.add_file(1, &[0, 1]);
    rig.tracker.open(2);
    for time in 0..600 {
        rig.now += SECOND / 10;
        rig.send(2, &[time]);
    }
    rig.tracker.caught_up(&2);
    rig.listen_for(SECOND);
    assert_eq!(rig.tracker.watermark(), 1);
}

#[test]
fn a_partition_is_quiet_after_a_restart_only_if_it_gained_nothing() {
    let mut rig = Rig::new(InputKind::Partitions, None);
    (1..=3).for_each(|input| rig.add_file(input, &[0, 1]));
    let mut rig = rig.restarted(HOUR);
    rig.tracker.tick(rig.now);
    assert!(!rig.tracker.is_quiet());
    (1..=3).for_each(|input| rig.tracker.fell_behind(&input));
    assert_eq!(rig.send(1, &[2, 100]) + rig.send(2, &[2, 90]), 0);
    (1..=3).for_each(|input| rig.tracker.caught_up(&input));
    assert_eq!(rig.tracker.watermark(), 90);
}

#[test]
fn a_stray_time_is_forgotten_by_the_idle_timeout() {
    let mut rig = Rig::new(InputKind::Files, Some(SECOND));
    rig.add_file(1, &[1, 2, 12 * HOUR, 3]);
    rig.listen_for(SECOND);
    assert_eq!(rig.tracker.watermark(), SECOND + 3);
}

#[test]
fn a_sender_from_the_future_neither_holds_time_nor_moves_it() {
    for skew in [HOUR, 8 * HOUR, 400 * DAY] {
        let mut rig = Rig::new(InputKind::Senders, None);
        rig.connect(1);
        rig.send(1, &[START + skew; 3]);
        rig.listen_for(60 * SECOND);
        rig.connect(2);
        for _ in 0..60 {
            rig.listen_for(SECOND);
            rig.send(1, &[rig.now + skew]);
            assert_eq!(rig.send(2, &[rig.now]), 0);
        }
        assert_eq!(rig.tracker.watermark(), rig.now);
    }
}

#[test]
fn a_few_rows_that_are_hours_ahead_make_no_others_late() {
    for base in [0, START] {
        let mut rig = Rig::new(InputKind::Senders, None);
        rig.connect(1);
        rig.send(1, &[base, base + 1]);
        rig.connect(2);
        rig.send(2, &[base + 8 * HOUR; 3]);
        rig.tracker.end(&1);
        rig.listen_for(2 * QUIET_LIMIT);
        rig.tracker.end(&2);
        rig.connect(3);
        assert_eq!(rig.send(3, &[base + 2, base + 3]), 0);
    }
}

#[test]
fn a_feed_that_is_ahead_as_a_whole_moves_time() {
    for (skew, is_new) in [(8 * HOUR, true), (3 * DAY, true), (8 * HOUR, false)] {
        let mut rig = Rig::new(InputKind::Senders, None);
        rig.connect(1);
        if !is_new {
            rig.send(1, &[START, START]);
        }
        for _ in 0..if is_new { 12 } else { 32 } {
            rig.listen_for(SECOND);
            rig.send(1, &[rig.now + skew]);
        }
        assert_eq!(rig.tracker.watermark(), rig.now + skew);
    }
}

#[test]
fn connections_of_one_row_each_vouch_for_one_another() {
    let mut rig = Rig::new(InputKind::Senders, None);
    let mut watermarks = Vec::new();
    for (input, time) in (1..).zip([10, 20, DAY, 30, 2 * HOUR, 4 * HOUR]) {
        rig.connect(input);
        assert_eq!(rig.send(input, &[time]), 0);
        rig.tracker.end(&input);
        watermarks.push(rig.tracker.watermark());
    }
    assert_eq!(watermarks, [i64::MIN, 20, 20, 30, 30, 2 * HOUR]);
}

#[test]
fn files_of_one_row_each_vouch_for_one_another_in_one_run_or_many() {
    let mut following = Rig::new(InputKind::Files, None);
    let mut scheduled = Rig::new(InputKind::Files, None);
    for input in 0..6 {
        following.add_file(input, &[i64::from(input)]);
        scheduled = scheduled.restarted(HOUR);
        scheduled.add_file(input, &[i64::from(input)]);
    }
    assert_eq!([following.tracker.watermark(), scheduled.tracker.watermark()], [3, 5]);
}

#[test]
fn the_progress_of_an_input_is_read_as_format_1_stored_it() {
    let stored = r#"{"newest":-9223372036854775808,"previous":7,"jumped":true,"quiet_since":3}"#;
    let progress: InputProgress = serde_json::from_str(stored).unwrap();
    let expected = r#"{"newest":-9223372036854775808,"previous":7,"jumped":true,"quiet_since":3,"stray":null}"#;
    assert_eq!(serde_json::to_string(&progress).unwrap(), expected);
}

#[test]
fn the_late_rows_of_a_long_batch_are_those_more_than_the_delay_behind() {
    const DELAY: i64 = 100;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tracker = WatermarkTracker::new(InputKind::Files, DELAY, None, START);
    tracker.open(1_u32);
    let mut newest = START - HOUR;
    tracker.observe(&1, &[newest, newest], START);
    let mut late_count = 0;
    for _ in 0..50 {
        let mut times = Vec::new();
        let mut expected = Vec::new();
        for row in 0..rng.usize(1..2000) {
            let lag = if rng.usize(..500) == 0 { DELAY + 1 } else { rng.i64(-10..=DELAY) };
            times.push(newest - lag);
            newest = newest.max(newest - lag);
            if lag > DELAY {
                expected.push((row, newest - DELAY));
            }
        }
        assert_eq!(tracker.observe(&1, &times, START), expected);
        assert_eq!(tracker.watermark(), newest - DELAY);
        late_count += expected.len();
    }
    assert!(late_count > 0);
}
