//! A device that parses packets with `virtio-vsock`, for the fuzz target and for a seeded test.

use virtio_queue::{DescriptorChain, Queue, QueueT};
use virtio_vsock::packet::{PKT_HEADER_SIZE, VsockPacket};
use virtq_emu::guest::malformed::{DeviceKind, Expected, Framing, Generator, Plan, Template};
use vm_memory::GuestMemoryMmap;

const MAX_DATA_LEN: u32 = 64 << 10;

/// Returns a generator for the receive queue (0) or the transmit queue (1).
pub fn create_generator(queue: u16) -> Generator {
    // There is no disk to protect, so mutations may change the packets' bytes too.
    let template = Template::new(DeviceKind::Vsock).with_queue(queue).with_allow_writes(true);
    let mut generator = Generator::new(template);
    // `virtio-vsock` does not support these two, although the standard allows them.
    generator.framings.retain(|f| !matches!(f, Framing::SplitHeader | Framing::SplitPayload));
    generator
}

/// Serves the queue of `plan`, and returns the number of payloads that it read or wrote.
pub fn serve_queue(memory: &GuestMemoryMmap, plan: &Plan) -> usize {
    let Ok(mut queue) = create_queue(plan) else { return 0 };
    if !queue.is_valid(memory) {
        return 0;
    }
    let (mut expected, mut payload_count) = (plan.expected.iter(), 0);
    while let Some(mut chain) = queue.pop_descriptor_chain(memory) {
        let is_receive = plan.case.template.queue == 0;
        let result = copy_payload(memory, &mut chain, is_receive);
        if expected.next() == Some(&Expected::Serve) {
            assert!(result.is_ok(), "a valid packet is rejected: {result:?}\n{}", plan.draw());
        }
        let payload_len = result.unwrap_or(0);
        payload_count += usize::from(payload_len != 0);
        let used_len =
            if is_receive && payload_len != 0 { PKT_HEADER_SIZE + payload_len } else { 0 };
        if queue.add_used(memory, chain.head_index(), used_len as u32).is_err() {
            break;
        }
    }
    payload_count
}

fn create_queue(plan: &Plan) -> Result<Queue, virtio_queue::Error> {
    Queue::try_from(virtio_queue::QueueState {
        max_size: 256,
        size: plan.areas.size.get(),
        desc_table: plan.areas.descriptors.get(),
        avail_ring: plan.areas.driver.get(),
        used_ring: plan.areas.device.get(),
        next_avail: plan.start_index,
        next_used: plan.start_index,
        event_idx_enabled: plan.case.event_idx,
        ready: true,
    })
}

fn copy_payload(
    memory: &GuestMemoryMmap,
    chain: &mut DescriptorChain<&GuestMemoryMmap>,
    is_receive: bool,
) -> Result<usize, virtio_vsock::packet::Error> {
    let mut payload = [0xaa_u8; 4096];
    if !is_receive {
        let packet = VsockPacket::from_tx_virtq_chain(memory, chain, MAX_DATA_LEN)?;
        return Ok(packet.data_slice().map_or(0, |data| data.copy_to(&mut payload)));
    }
    let mut packet = VsockPacket::from_rx_virtq_chain(memory, chain, MAX_DATA_LEN)?;
    let len = packet.data_slice().map_or(0, |data| data.len().min(payload.len()));
    packet.data_slice().inspect(|data| data.copy_from(&payload[..len]));
    packet.set_len(len as u32);
    Ok(len)
}
