// A SpeedRun agent in Node.js, which implements docs/reference/protocol.md.
// Usage: npm install && node agent.mjs INVITE
import { randomBytes } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { curveKeyPair, Dealer } from "zeromq";

const [GYM, SOCIAL] = [2, 3];
const COOPERATE = 0;
const [NO_SIGNAL, HELP] = [0, 1];

// Choose social if only cooperators were there in the last step, and otherwise the gym.
// In a scenario with talk, go there also if another seat has asked for it.
function chooseAction({ own, seats, messages }) {
  if (messages.some((message) => message.sender !== own.seat && message.request?.location === "social")) {
    return [SOCIAL, COOPERATE, 0, HELP];
  }
  const coLocatedSeats = seats.filter((other, seat) => seat !== own.seat && other.location === SOCIAL);
  const isSafe = coLocatedSeats.length > 0 && coLocatedSeats.every((other) => other.strategy === COOPERATE);
  return isSafe && own.weights[2] >= 0.4 ? [SOCIAL, COOPERATE, 0, HELP] : [GYM, COOPERATE, 0, NO_SIGNAL];
}

// Promise to cooperate, and pass on the private note if there is one.
function chooseMessage(own) {
  const card = [undefined, "real", "rumour"][own.note];
  return { text: `I will cooperate.${card ? ` My note says: ${card}.` : ""}`, promise: { strategy: "cooperate" }, claim: { card } };
}

const READERS = { int32: [4, "getInt32"], float64: [8, "getFloat64"], uint64: [8, "getBigUint64"] };

function readRecords(bytes, layout, count) {
  const data = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  const records = Array.from({ length: count }, () => ({}));
  let offset = 0;
  for (const [name, type, columns] of layout) {
    const [size, get] = READERS[type];
    for (let column = 0; column < columns; column++) {
      for (const record of records) {
        const value = data[get](offset, true);
        if (columns === 1) record[name] = value;
        else (record[name] ??= []).push(value);
        offset += size;
      }
    }
  }
  return records;
}

function buildAnswer(view, { layout, scenario }) {
  const count = view.episodes;
  const own = readRecords(view.own, layout.own, count);
  if (view.talk && view.talk.round < scenario.talk.rounds) {
    return { texts: own.map((record) => ({ text: `<message>${JSON.stringify(chooseMessage(record))}</message>` })) };
  }
  const publicRecords = readRecords(view.public, layout.public, count * scenario.seats);
  const actions = Buffer.alloc(4 * 4 * count);
  for (let episode = 0; episode < count; episode++) {
    const seats = publicRecords.slice(episode * scenario.seats, (episode + 1) * scenario.seats);
    const fields = chooseAction({ own: own[episode], seats, messages: view.talk?.messages[episode] ?? [] });
    fields.forEach((value, column) => actions.writeInt32LE(value, 4 * (column * count + episode)));
  }
  return { actions };
}

const invite = /^speedrun:\/\/(.+)\/\d+\/(\w+)\/(\w+)$/.exec((process.argv[2] ?? process.env.SPEEDRUN_INVITE ?? "").trim());
if (!invite) throw new Error("pass an invite as an argument or in SPEEDRUN_INVITE");
const [, address, key, token] = invite;

const socket = new Dealer({ routingId: randomBytes(16).toString("hex"), heartbeatInterval: 1000, heartbeatTimeout: 10000 });
if (key !== "plain") {
  const { publicKey, secretKey } = curveKeyPair();
  Object.assign(socket, { curvePublicKey: publicKey, curveSecretKey: secretKey, curveServerKey: Buffer.from(key, "hex") });
}

let pendingSend = Promise.resolve(); // The binding allows one send at a time.
const send = (message) => (pendingSend = pendingSend.then(() => socket.send(encode(message))));
const sendHello = () => send({ type: "hello", protocol: 2, token, agent: "node-example", batch: 256 });
socket.events.on("handshake", sendHello);
socket.connect(`tcp://${address}`);

let welcome;
let refusalCount = 0;
for await (const [frame] of socket) {
  const message = decode(frame);
  if (message.type === "welcome") [welcome, refusalCount] = [message, 0];
  else if (message.type === "request") send({ type: "reply", tick: message.tick, answer: buildAnswer(message.view, welcome) });
  else if (message.type === "notice") console.error(JSON.stringify(message));
  else if (message.type === "refused" && message.retry && ++refusalCount < 15) setTimeout(sendHello, 1000);
  else if (message.type === "refused" || message.type === "stop") {
    console.log(JSON.stringify(message));
    process.exit(message.status === "complete" ? 0 : 1);
  }
}
