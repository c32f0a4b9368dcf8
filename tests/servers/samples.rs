//! A flood that records who answered each request, and how long it took.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::rig::{Address, Flood, Load};

/// One answered request.
#[derive(Clone)]
pub struct Sample {
    pub began: Instant,
    pub took: Duration,
    pub instance: String,
}

#[derive(Clone, Default)]
pub struct Samples(Arc<Mutex<Vec<Sample>>>);

impl Samples {
    pub fn all(&self) -> Vec<Sample> {
        self.0.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn slowest(&self) -> Duration {
        self.slowest_begun_before(Instant::now())
    }

    #[track_caller]
    pub fn slowest_begun_before(&self, moment: Instant) -> Duration {
        let earlier = self.all().into_iter().filter(|it| it.began < moment);
        let slowest = earlier.map(|it| it.took).max();
        slowest.expect("no request was answered")
    }
}

pub fn record(load: Load, web: &Address) -> (Flood, Samples) {
    let samples = Samples::default();
    let (web, sink) = (web.clone(), samples.clone());
    let flood = load.of(move || {
        let began = Instant::now();
        let instance = web.try_instance()?;
        sink.0.lock().unwrap().push(Sample {
            began,
            took: began.elapsed(),
            instance: instance.clone(),
        });
        Ok(instance)
    });
    (flood, samples)
}
