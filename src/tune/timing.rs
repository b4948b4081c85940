//! From single measurements to times that can be compared.

/// A smaller gain is not worth a kernel of its own, however sure it is.
const LEAST_GAIN: f64 = 0.005;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub ms: f64,
    /// The standard error of `ms`.
    pub noise: f64,
}

impl Timing {
    /// Each schedule's timing, from repeats in which each is timed once.
    ///
    /// The card's clock drifts with its load, so every repeat is first scaled to the same length.
    pub fn of(repeats: &[Vec<f64>]) -> Vec<Self> {
        let lengths: Vec<f64> = repeats.iter().map(|times| times.iter().sum()).collect();
        let usual = median(lengths.clone());
        let timing = |schedule: usize| {
            let times: Vec<_> =
                repeats.iter().zip(&lengths).map(|(times, length)| times[schedule] * usual / length).collect();
            let ms = median(times.clone());
            // For normal noise, a median's error is 1.86 median deviations over the root of the count.
            let deviation = median(times.iter().map(|time| (time - ms).abs()).collect());
            Self { ms, noise: 1.86 * deviation / (times.len() as f64).sqrt() }
        };
        (0..repeats[0].len()).map(timing).collect()
    }

    /// Whether it is faster than `other` by more than chance would explain.
    pub fn beats(self, other: Self) -> bool {
        other.ms - self.ms > (2.0 * (self.noise + other.noise)).max(LEAST_GAIN * other.ms)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Times with 3% of jitter, on a clock that slows by a fifth, with one interruption.
    fn race(seed: u64, times: [f64; 3]) -> Vec<Timing> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut repeat =
            |repeat| times.map(|ms| ms * (1.0 + f64::from(repeat) / 200.0) * (1.0 + 0.03 * rng.f64())).to_vec();
        let mut repeats: Vec<_> = (0..40).map(&mut repeat).collect();
        repeats[7][1] *= 10.0;
        Timing::of(&repeats)
    }

    #[test]
    fn a_real_gain_shows_through_the_noise_and_an_equal_seldom_wins() {
        let races: Vec<_> = (0..100).map(|seed| race(seed, [1.0, 0.98, 1.0])).collect();
        assert!(races.iter().all(|timings| timings[1].beats(timings[0])));
        assert!(races.iter().filter(|timings| timings[2].beats(timings[0])).count() <= 5);
    }
}
