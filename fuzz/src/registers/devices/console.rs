//! The console drivers and the console device.

use arbitrary::Arbitrary;
use virtq::console::{Emergency, PortId, Ports, Size};
use virtq::device::Device;
use virtq::wire::console::Control;
use virtq::zerocopy::IntoBytes;
use virtq::{Console, Error, Options, Platform, Transport};
use virtq_emu::ConsoleDevice;
use virtq_emu::devices::console::HostPort;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

/// Each port has enough bytes for this many reads of `MAX_LEN`.
const MAX_OPERATIONS: usize = 64;
const MAX_LEN: usize = 128;

type Context<'a> = DriverContext<'a, ConsoleDevice>;

#[derive(Arbitrary, Clone, Copy)]
pub struct ConsoleTarget {
    is_multiport: bool,
}

/// Either `ports` is set, or port 0 is open.
pub struct ConsoleDriver {
    ports: Option<Ports>,
    open_ports: [Option<Console>; 2],
}

#[derive(Arbitrary)]
enum Operation {
    Read,
    ReadAsync,
    WriteAll,
    TryWrite,
    GetSize,
    EmergencyWrite,
    PollChanges,
    Close,
}

/// Port `id` sends these bytes, so one that is lost, repeated or misrouted is detected.
fn generate_stream(id: usize) -> impl Iterator<Item = u8> {
    (0..251).cycle().skip(100 * id)
}

impl DeviceTarget for ConsoleTarget {
    type Model = ConsoleDevice;
    type Driver = ConsoleDriver;

    fn new_model(self) -> ConsoleDevice {
        // The driver has capacity for two ports, and must reject the third.
        let ports = [HostPort::console(), HostPort::named("data"), HostPort::named("spare")];
        let mut device = ConsoleDevice::multiport(3);
        for (id, mut port) in ports.into_iter().enumerate() {
            let period = Vec::from_iter(generate_stream(id).take(251));
            port.send(&period.repeat((MAX_LEN * MAX_OPERATIONS).div_ceil(period.len())));
            port.resize(Size { columns: 80, rows: 25 });
            device.plug(PortId(id as u8), port);
        }
        device
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<ConsoleDriver, Error> {
        let (ports, console) = match self.is_multiport {
            true => (Some(Ports::with_options(transport, platform, options, 2)?), None),
            false => (None, Some(Console::with_options(transport, platform, options)?)),
        };
        Ok(ConsoleDriver { ports, open_ports: [console, None] })
    }

    fn get_device(driver: &ConsoleDriver) -> &Device {
        let console = driver.open_ports[0].as_ref().map(Console::device);
        console.or(driver.ports.as_ref().map(Ports::device)).expect("a new driver has either")
    }

    fn run_operations(
        self,
        ConsoleDriver { mut ports, mut open_ports }: ConsoleDriver,
        context: &Context<'_>,
        input: &mut FuzzInput<'_>,
    ) {
        let mut streams = [generate_stream(0), generate_stream(1)];
        for _ in 0..MAX_OPERATIONS {
            let Some((operation, argument)) = input.next_operation::<(_, u8)>() else { break };
            let (id, len) = (usize::from(argument & 1), 1 + usize::from(argument >> 1));
            match (operation, &mut open_ports[id], &mut ports) {
                (Operation::PollChanges, _, Some(ports)) => {
                    context.check(ports.try_next_change());
                    let text = format!("{ports:?}");
                    assert!(!text.contains(char::is_control), "a name is not escaped: {text}");
                }
                (Operation::Close, slot @ Some(_), Some(_)) => *slot = None,
                (_, slot @ None, Some(ports)) => {
                    *slot = context.check(match id {
                        0 => ports.open(PortId(0), context.timeout()),
                        _ => ports.open("data", context.timeout()),
                    });
                }
                (operation, Some(console), _) => {
                    let data = &mut [0; MAX_LEN][..len];
                    let len = context.check(call_port(console, operation, data, context));
                    let data = &data[..len.unwrap_or(0)];
                    let is_expected = streams[id].by_ref().take(data.len()).eq(data.to_vec());
                    context.expect(is_expected, "a port returned the wrong bytes");
                }
                (_, None, None) => {}
            }
        }
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        let events = [Control::DEVICE_READY, Control::PORT_READY, Control::PORT_OPEN];
        let messages = events.map(|event| Control::new(1, event, true).as_bytes().to_vec());
        [Vec::new()].into_iter().chain(messages).collect()
    }
}

/// Makes one call, and returns how many bytes it read into `data`.
fn call_port(
    console: &mut Console,
    operation: Operation,
    data: &mut [u8],
    context: &Context<'_>,
) -> Result<usize, Error> {
    match operation {
        Operation::Read => return console.input.read(data, context.timeout()),
        Operation::ReadAsync => {
            return Ok(context.poll_once(console.input.read_async(data))?.unwrap_or(0));
        }
        Operation::WriteAll => console.output.write_all(data, context.timeout())?,
        Operation::TryWrite => _ = console.output.try_write(data)?,
        Operation::GetSize => {
            let size = console.output.size()?;
            let is_expected = size.is_none_or(|size| size == Size { columns: 80, rows: 25 });
            context.expect(is_expected, "a port's size is wrong");
        }
        Operation::EmergencyWrite => Emergency::of(console.device())?.write(&data[..1])?,
        Operation::PollChanges | Operation::Close => {}
    }
    Ok(0)
}
