//! The core's load generator.

use std::time::Duration;

use super::{Error, Volume, op, sys};

pub struct Measurement(Box<sys::iserd_load_result>);

impl Volume {
    /// Keeps each queue busy with these arguments until the run is over, or the volume drains.
    pub async fn load(&self, args: &sys::iserd_load_args) -> Result<Measurement, Error> {
        let mut all = Box::<sys::iserd_load_result>::default();
        for queue in self
            .on_each_queue(|queue| op::volume_load(queue, args))
            .await?
        {
            all.operations += queue.operations;
            all.elapsed = all.elapsed.max(queue.elapsed);
            all.latency_sum += queue.latency_sum;
            all.latency_max = all.latency_max.max(queue.latency_max);
            for (sum, more) in all.latency.iter_mut().zip(queue.latency) {
                *sum += more;
            }
        }
        Ok(Measurement(all))
    }
}

impl Measurement {
    pub fn operations(&self) -> u64 {
        self.0.operations
    }

    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.0.elapsed)
    }

    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.latency_sum / self.0.operations.max(1))
    }

    pub fn max(&self) -> Duration {
        Duration::from_nanos(self.0.latency_max)
    }

    /// The latency that this many in a thousand did not exceed, at most 3% too high.
    pub fn per_mille(&self, share: u64) -> Duration {
        let wanted = (self.0.operations * share).div_ceil(1000);
        let mut seen = 0;
        let bucket = self.0.latency.iter().take_while(|&count| {
            seen += count;
            seen < wanted
        });
        let (next, steps) = (bucket.count() as u64 + 1, u64::from(sys::ISERD_LOAD_STEPS));
        Duration::from_nanos((steps + next % steps) << (next / steps)).min(self.max())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_the_upper_edges_of_their_buckets() {
        let mut result = Box::new(sys::iserd_load_result {
            operations: 1000,
            latency_max: 1_000_000,
            ..Default::default()
        });
        result.latency[0] = 500;
        result.latency[32 * 10 + 8] = 499;
        result.latency[32 * 14 + 29] = 1;
        let measured = Measurement(result);
        let at = |share| measured.per_mille(share).as_nanos();
        assert_eq!(
            [at(500), at(501), at(999), at(1000)],
            [33, 41 << 10, 41 << 10, 1_000_000]
        );
    }
}
