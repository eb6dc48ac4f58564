from modelserver_cli.main import app

app(prog_name="modelserver")
