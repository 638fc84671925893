// What run.py does, in the onnxruntime-web that is installed in the current folder.
const fs = require("node:fs");
const path = require("node:path");
const ort = require(require.resolve("onnxruntime-web", { paths: [process.cwd()] }));

async function main(folder) {
  ort.env.wasm.numThreads = 1;
  const read = (name) => fs.readFileSync(path.join(folder, name));
  const answers = {};
  for (const [name, { type, dims, data }] of Object.entries(JSON.parse(read("cases.json")))) {
    const session = await ort.InferenceSession.create(read(`${name}.onnx`));
    const outputs = await session.run({ [session.inputNames[0]]: new ort.Tensor(type, data, dims) });
    const [y] = Object.values(outputs);
    answers[name] = { dims: y.dims, data: Array.from(y.data, Number) };
  }
  console.log(JSON.stringify(answers));
}

main(process.argv[2]);
