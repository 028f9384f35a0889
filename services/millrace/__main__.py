from millrace.launch.cli import app

app(prog_name="millrace")
