//! Key events from the host. Only the handler takes them, and nothing ever arms the queue.

use virtq::input::Event;
use virtq::{DeviceType, Error, Input, Options};

use super::{create_platform, find_device};
use crate::interrupts::IrqLock;
use crate::threads::Semaphore;

/// Each takes two of the 64 event buffers.
const KEY_COUNT: usize = 100;

pub fn check_handler() -> Result<(), Error> {
    static LAST_EVENT: IrqLock<Option<Event>> = IrqLock::new(None);
    static REPORTED: Semaphore = Semaphore::new();
    let (transport, line) = find_device(DeviceType::INPUT)?;
    let options = Options::new().keep_interrupts_enabled();
    let mut keyboard = Input::with_options(transport, create_platform(), options)?;
    line.set_handler(&keyboard.device().clone(), move || {
        while let Some(event) = keyboard.try_next_event().unwrap() {
            match event {
                Event::Report => REPORTED.up(),
                event => LAST_EVENT.with(|last| *last = Some(event)),
            }
        }
    });

    for index in 0..KEY_COUNT {
        println!("waiting for key: {index}");
        REPORTED.down();
        println!("event: {:?}", LAST_EVENT.with(Option::take).expect("a key precedes each report"));
    }
    Ok(())
}
