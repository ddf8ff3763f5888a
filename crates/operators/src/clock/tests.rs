use super::*;
use weir_core::types::HOUR;

/// The wall clock at the start of each test.
const START: i64 = 20_000 * DAY;

/// A stream's clock with no delay, and the wall clock.
struct Rig {
    clock: WatermarkTracker<u32>,
    now: i64,
}

impl Rig {
    fn new(kind: InputKind, idle_timeout: Option<i64>) -> Self {
        Self { clock: WatermarkTracker::new(kind, 0, idle_timeout, START), now: START }
    }

    fn connect(&mut self, input: u32) {
        self.clock.note_event(self.now);
        self.clock.open(input);
        self.clock.caught_up(&input);
    }

    /// Gives how many of the `times` were behind the watermark.
    fn send(&mut self, input: u32, times: &[i64]) -> usize {
        self.clock.note_event(self.now);
        self.clock.observe(&input, times, self.now).len()
    }

    fn add_file(&mut self, input: u32, times: &[i64]) {
        self.clock.note_event(self.now);
        self.clock.open(input);
        self.send(input, times);
        self.clock.caught_up(&input);
    }

    fn listen_for(&mut self, time: i64) {
        for _ in 0..time / (SECOND / 10) {
            self.now += SECOND / 10;
            self.clock.tick(self.now);
        }
    }

    /// The clock of the next run, which starts after `downtime`.
    fn restarted(&self, downtime: i64) -> Self {
        fn stored<T: Serialize + serde::de::DeserializeOwned>(value: &T) -> T {
            serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
        }
        let now = self.now + downtime;
        let mut clock = WatermarkTracker::new(self.clock.kind, 0, None, now);
        let inputs = self.clock.inputs.iter().map(|(&input, clock)| (input, Some(stored(clock))));
        clock.restore(Some(stored(&self.clock.state())), inputs);
        Self { clock, now }
    }
}

#[test]
fn a_quiet_input_lets_go_without_another_row() {
    let mut rig = Rig::new(InputKind::Files, None);
    rig.add_file(1, &[0, 1]);
    rig.add_file(2, &[8, 9]);
    rig.listen_for(QUIET_LIMIT - SECOND);
    assert_eq!(rig.clock.watermark(), 1);
    rig.listen_for(3 * SECOND);
    assert_eq!(rig.clock.watermark(), 9);
    assert!(!rig.clock.needs_ticks());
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
        rig.clock.tick(rig.now);
        assert_eq!(rig.send(1, &[2, 50, 100]) + rig.send(2, &[2, 50, 90]), 0);
        rig.listen_for(SECOND);
        assert_eq!(rig.clock.watermark(), 90);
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
    assert_eq!(rig.clock.watermark(), 90);
}

#[test]
fn the_watermark_of_a_job_that_is_always_slow_still_moves() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.connect(1);
    for time in 0..=100 {
        rig.now += SECOND;
        rig.send(1, &[time]);
    }
    assert_eq!(rig.clock.watermark(), 100);
}

#[test]
fn a_sender_that_does_not_come_back_is_waited_for_until_it_is_quiet() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.clock.await_senders(2);
    rig.connect(1);
    rig.listen_for(QUIET_LIMIT - SECOND);
    rig.send(1, &[1, 2]);
    assert_eq!((rig.clock.watermark(), rig.clock.obstacle()), (i64::MIN, Obstacle::AbsentSenders(1)));
    rig.listen_for(2 * SECOND);
    assert_eq!(rig.clock.watermark(), 2);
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
    assert_eq!(rig.clock.watermark(), rig.now);
}

#[test]
fn a_burst_from_the_future_is_not_the_whole_feed() {
    let mut rig = Rig::new(InputKind::Senders, None);
    rig.connect(1);
    rig.send(1, &[START, START]);
    rig.connect(2);
    rig.send(2, &[START + 8 * HOUR; 2 * MANY_ROWS]);
    rig.clock.end(&1);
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
    assert_eq!(rig.clock.watermark(), rig.now - QUIET_LIMIT + SECOND);
}

#[test]
fn a_pause_is_no_idle_time() {
    let mut rig = Rig::new(InputKind::Senders, Some(SECOND));
    rig.connect(1);
    rig.send(1, &[0, 1]);
    rig.now += QUIET_LIMIT;
    rig.clock.tick(rig.now);
    assert_eq!(rig.send(1, &[2]), 0);
}

#[test]
fn the_time_spent_on_one_file_makes_no_other_quiet() {
    let mut rig = Rig::new(InputKind::Files, None);
    rig.add_file(1, &[0, 1]);
    rig.clock.open(2);
    for time in 0..600 {
        rig.now += SECOND / 10;
        rig.send(2, &[time]);
    }
    rig.clock.caught_up(&2);
    rig.listen_for(SECOND);
    assert_eq!(rig.clock.watermark(), 1);
}

#[test]
fn a_partition_is_quiet_after_a_restart_only_if_it_gained_nothing() {
    let mut rig = Rig::new(InputKind::Partitions, None);
    (1..=3).for_each(|input| rig.add_file(input, &[0, 1]));
    let mut rig = rig.restarted(HOUR);
    rig.clock.tick(rig.now);
    assert!(!rig.clock.is_quiet());
    (1..=3).for_each(|input| rig.clock.fell_behind(&input));
    assert_eq!(rig.send(1, &[2, 100]) + rig.send(2, &[2, 90]), 0);
    (1..=3).for_each(|input| rig.clock.caught_up(&input));
    assert_eq!(rig.clock.watermark(), 90);
}

#[test]
fn a_stray_time_is_forgotten_by_the_idle_timeout() {
    let mut rig = Rig::new(InputKind::Files, Some(SECOND));
    rig.add_file(1, &[1, 2, 12 * HOUR, 3]);
    rig.listen_for(SECOND);
    assert_eq!(rig.clock.watermark(), SECOND + 3);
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
        assert_eq!(rig.clock.watermark(), rig.now);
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
        rig.clock.end(&1);
        rig.listen_for(2 * QUIET_LIMIT);
        rig.clock.end(&2);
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
        assert_eq!(rig.clock.watermark(), rig.now + skew);
    }
}

#[test]
fn connections_of_one_row_each_vouch_for_one_another() {
    let mut rig = Rig::new(InputKind::Senders, None);
    let mut watermarks = Vec::new();
    for (input, time) in (1..).zip([10, 20, DAY, 30, 2 * HOUR, 4 * HOUR]) {
        rig.connect(input);
        assert_eq!(rig.send(input, &[time]), 0);
        rig.clock.end(&input);
        watermarks.push(rig.clock.watermark());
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
    assert_eq!([following.clock.watermark(), scheduled.clock.watermark()], [3, 5]);
}

#[test]
fn the_clock_of_an_input_is_read_as_format_1_stored_it() {
    let stored = r#"{"newest":-9223372036854775808,"previous":7,"jumped":true,"quiet_since":3}"#;
    let clock: InputProgress = serde_json::from_str(stored).unwrap();
    assert!(clock.has_one_row());
    assert_eq!(clock.quiet_since, Some(3));
}
