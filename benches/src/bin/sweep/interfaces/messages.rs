//! Drivers whose devices send unsolicited messages.

use virtq::input::Event;
use virtq::input::{Key, KeyState};
use virtq::queue::BufferGuard;
use virtq::{Input, Net, Spin};
use virtq_emu::{InputDevice, NetDevice};

use super::{Row, rows_for_sizes};
use crate::fixture::{Fixture, block_on, unchecked_model};

pub fn net() -> Vec<Row> {
    const SIZES: &[usize] = &[60, 1514, 15014];
    let device = |bytes: usize| {
        let device = NetDevice::looped().with_mtu((bytes as u16 - 14).max(1500));
        Fixture::new(device, unchecked_model(), Net::new)
    };
    let in_place = rows_for_sizes(
        "frame out and back, in place",
        SIZES,
        device,
        [
            Some(|fixture, frame| {
                let broadcast = |frame: &mut BufferGuard<'_>| {
                    frame[..6].fill(0xff);
                    Ok(())
                };
                fixture.poll(|net| net.tx.push(frame.len(), broadcast));
                fixture.driver.tx.kick().unwrap();
                let len = fixture.poll(|net| Ok(net.rx.peek()?.map(|frame| frame.data.len())));
                fixture.driver.rx.release();
                assert_eq!(len, frame.len());
            }),
            None,
            None,
        ],
    );
    let slices = rows_for_sizes(
        "frame out and back, slice",
        SIZES,
        device,
        [
            Some(|fixture, frame| {
                fixture.poll(|net| net.tx.try_send(frame));
                assert_eq!(fixture.poll(|net| net.rx.try_receive(frame)), frame.len());
            }),
            Some(|fixture, frame| {
                fixture.driver.tx.send(frame, Spin).unwrap();
                assert_eq!(fixture.driver.rx.receive(frame, Spin), Ok(frame.len()));
            }),
            Some(|fixture, frame| {
                block_on(fixture.driver.tx.send_async(frame)).unwrap();
                assert_eq!(block_on(fixture.driver.rx.receive_async(frame)), Ok(frame.len()));
            }),
        ],
    );
    in_place.chain(slices).collect()
}

pub fn input() -> Vec<Row> {
    type Keyboard = Fixture<Input, InputDevice>;
    const PRESS: Event = Event::Key(Key::KEY_A, KeyState::Pressed);
    /// An event has 8 bytes.
    fn events(fixture: &mut Keyboard, bytes: usize, next: fn(&mut Keyboard) -> Event) {
        fixture.device.with(|host| host.inject(std::iter::repeat_n(PRESS, bytes / 8)));
        (0..bytes / 8).for_each(|_| assert_eq!(next(fixture), PRESS));
    }
    rows_for_sizes(
        "input events",
        &[8, 8192],
        |_| Fixture::new(InputDevice::keyboard(), unchecked_model(), Input::new),
        [
            Some(|fixture, data| {
                events(fixture, data.len(), |fixture| fixture.poll(Input::try_next_event))
            }),
            Some(|fixture, data| {
                events(fixture, data.len(), |fixture| fixture.driver.next_event(Spin).unwrap())
            }),
            Some(|fixture, data| {
                events(fixture, data.len(), |fixture| {
                    block_on(fixture.driver.next_event_async()).unwrap()
                });
            }),
        ],
    )
    .collect()
}
