//! The delays between attempts to reach a server. Each connector decides for itself which failures are worth a retry.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Exponential backoff: an endless series of delays, each twice the one before, up to a maximum.
pub struct Backoff {
    policy: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(min_delay: Duration, max_delay: Duration) -> Self {
        let policy = ExponentialBuilder::new().with_min_delay(min_delay).with_max_delay(max_delay).without_max_times();
        Self { policy, delays: policy.build() }
    }

    /// How long to wait before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("the number of delays has no limit")
    }

    /// Starts again from the shortest delay.
    pub fn reset(&mut self) {
        self.delays = self.policy.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_until_a_reset() {
        // backon multiplies in floating point.
        let rounded_millis = |delay: Duration| (delay.as_secs_f64() * 1000.0).round() as u64;
        let mut backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(1));
        for expected in [25, 50, 100, 200, 400, 800, 1000, 1000] {
            assert_eq!(rounded_millis(backoff.next_delay()), expected);
        }
        backoff.reset();
        assert_eq!(rounded_millis(backoff.next_delay()), 25);
    }
}
