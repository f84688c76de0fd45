//! A driver on an emulated device.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use virtq::{AnyTransport, Error};
use virtq_emu::guest::{MachinePlatform, Port};
use virtq_emu::{Attached, Device, Interface, Machine, Model};

pub type Transport = AnyTransport<Port, Port>;

pub struct Fixture<T, D> {
    pub driver: T,
    pub device: Attached<D>,
    pub platform: MachinePlatform,
}

/// The model with only the checks that serving needs.
pub fn unchecked_model() -> Model {
    Model::new(Interface::Mmio).unwatched()
}

impl<T, D: Device> Fixture<T, D> {
    pub fn new(
        device: D,
        model: Model,
        driver: impl FnOnce(Transport, MachinePlatform) -> Result<T, Error>,
    ) -> Self {
        let machine = Machine::new();
        let device = machine.attach(device, model);
        let driver = driver(device.transport(), machine.platform()).unwrap();
        Self { driver, device, platform: machine.platform() }
    }

    /// Repeats a non-blocking call, and steps the device in between.
    pub fn poll<V>(&mut self, mut call: impl FnMut(&mut T) -> Result<Option<V>, Error>) -> V {
        loop {
            match call(&mut self.driver).unwrap() {
                Some(value) => return value,
                None => self.device.step(),
            };
        }
    }
}

/// Runs a future that steps its own device, as the drivers' futures do.
pub fn block_on<V>(future: impl Future<Output = V>) -> V {
    let (mut future, mut context) = (pin!(future), Context::from_waker(Waker::noop()));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut context) {
            return value;
        }
    }
}
