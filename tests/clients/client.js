// Calls a server through @grpc/grpc-js, and prints what came of each call.
// Its arguments: the address, a folder that has the schemas, and for TLS a key and a certificate.
const { randomBytes } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, folder, ...pems] = process.argv.slice(2);
const [key, certificate] = pems.map((path) => readFileSync(path));
const schemas = loader.loadFileDescriptorSetFromBuffer(readFileSync(`${folder}/schemas`));
const client = new (grpc.loadPackageDefinition(schemas).inference.GRPCInferenceService)(
  address,
  key ? grpc.credentials.createSsl(certificate, key, certificate) : grpc.credentials.createInsecure(),
  {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    // Over TLS, it compresses too. A name is needed there, since Node takes no address for one.
    ...(key && { "grpc.default_compression_algorithm": 2, "grpc.ssl_target_name_override": "localhost" }),
  },
);

function infer(content, model = "echo", options = {}) {
  return promisify(client.ModelInfer.bind(client))(
    {
      model_name: model,
      inputs: [{ name: "IN", datatype: "FP32", shape: [content.length / 4] }],
      parameters: [{ key: "folder", value: { string_param: folder } }],
      raw_input_contents: [content],
    },
    options,
  );
}

async function echoes(size) {
  const content = randomBytes(size);
  return (await infer(content)).raw_output_contents[0].equals(content);
}

async function words(text) {
  const stream = client.ModelStreamInfer();
  const contents = { bytes_contents: [Buffer.from(text)] };
  stream.end({ model_name: "words", inputs: [{ name: "TEXT", datatype: "BYTES", shape: [1], contents }] });
  const responses = await stream.toArray();
  return responses.map((each) => each.infer_response.raw_output_contents[0].subarray(4).toString());
}

const statusOf = (call) => call.then(() => "OK", (error) => grpc.status[error.code]);

async function main() {
  const atOnce = await Promise.all(Array.from({ length: 500 }, () => echoes(64)));
  const report = {
    echoed: [await echoes(4), await echoes(100_000), await echoes(20 << 20)],
    rightAtOnce: atOnce.filter(Boolean).length,
    words: await words("one two three"),
    unknownModel: await statusOf(infer(Buffer.alloc(4), "nothing")),
    tooLarge: await statusOf(infer(Buffer.alloc(31_000_000))),
    late: await statusOf(infer(Buffer.alloc(4), "held", { deadline: Date.now() + 1500 })),
  };
  console.log(JSON.stringify(report));
  client.close();
}

main();
