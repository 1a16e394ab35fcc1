// Uses the server with E2B's SDK for JavaScript.
const { Sandbox } = require("e2b");

async function main() {
  const sandbox = await Sandbox.create({ metadata: { sdk: "js" } });
  await sandbox.files.write("d/f", "text");
  console.log((await sandbox.commands.run("cat d/f")).stdout);
  const command = await sandbox.commands.run("head -1", { background: true, stdin: true });
  await sandbox.commands.sendStdin(command.pid, "typed\n");
  console.log((await command.wait()).stdout);
  let hear;
  const heard = new Promise((resolve) => (hear = resolve));
  const watcher = await sandbox.files.watchDir("d", hear);
  await sandbox.files.remove("d/f");
  console.log((await heard).name);
  await watcher.stop();
  console.log((await Sandbox.list({ query: { metadata: { sdk: "js" } } }).nextItems()).length);
  await sandbox.files.write("k", "kept");
  await sandbox.pause();
  console.log(await (await Sandbox.connect(sandbox.sandboxId)).files.read("k"));
  await sandbox.kill();
  console.log(await sandbox.isRunning());
}

main();
